"""Seeding that leaves the caller's random state alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch, and Python and numpy too: layer drop and masking often draw from those."""
    accelerator = device if device is not None and device.type not in ("cpu", "meta") else None
    backend = accelerator and torch.get_device_module(accelerator)
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    saved_on_device = backend and backend.get_rng_state(accelerator)
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        if backend:
            fresh = torch.Generator(accelerator).manual_seed(seed % 2**64)
            backend.set_rng_state(fresh.get_state(), accelerator)
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])
        if backend:
            backend.set_rng_state(saved_on_device, accelerator)
