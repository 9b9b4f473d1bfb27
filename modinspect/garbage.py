"""Python's cycle collector, kept from walking a large model's records again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seldom_collected() -> Iterator[None]:
    """For work that makes millions of objects and no garbage: collecting doubles its time."""
    before = gc.get_threshold()
    gc.set_threshold(5_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
