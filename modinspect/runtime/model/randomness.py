"""Seeding that leaves the caller's random state alone."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch, and Python and numpy too: layer drop and masking often draw from those.

    Without a `device`, every accelerator is seeded, as a constructor may build on any.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        wanted = accelerators() if device is None else [device]
        for accelerator in (each for each in wanted if each.type not in ("cpu", "meta")):
            backend = torch.get_device_module(accelerator)
            undo.callback(backend.set_rng_state, backend.get_rng_state(accelerator), accelerator)
            fresh = torch.Generator(accelerator).manual_seed(seed % 2**64)
            backend.set_rng_state(fresh.get_state(), accelerator)
        yield


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if kind else 0
    return [torch.device(kind.type, index) for index in range(count) if kind]


def python_random_state() -> tuple[Any, ...]:
    """The state of Python's and numpy's global generators."""
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2:]


def rewinder(value: Any) -> Callable[[], object] | None:
    """For a generator of torch, numpy or Python, a function that brings it back to this state."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return partial(setattr, bits, "state", bits.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None
