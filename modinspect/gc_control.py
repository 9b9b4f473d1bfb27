"""Keeping Python's cycle collector out of work that makes many small records."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """One full collection, once torch is imported, takes longer than tracing a thousand layers."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def collect_seldom() -> None:
    """For a short process: importing torch, and leaving, would each spend time in collections."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
