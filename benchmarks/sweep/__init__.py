"""Small models from other people's libraries, each with inputs that its documentation would use.

A library is a function that yields its cases, so a library is imported only when it is wanted.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch

os.environ.setdefault("YOLO_OFFLINE", "1")  # ultralytics would report its use

# Several of the libraries still use these names, which torch 2.16 no longer exports.
for _name in ("script", "interface", "trace"):
    _home = import_module("torch.jit._trace" if _name == "trace" else "torch.jit._script")
    setattr(torch.jit, _name, getattr(_home, _name))

BATCHES = ("first", "second", "held_out", "third", "fourth")


class Case(NamedTuple):
    name: str
    build: Callable
    args: tuple
    kwargs: dict


def case(name, build, *args, **kwargs):
    return Case(name, build, args, kwargs)


def cases(batches=BATCHES, only=()):
    """Each is named `library.Model`. With `only`, those of these libraries or names."""
    for batch in batches:
        for library in import_module(f"{__name__}.{batch}").LIBRARIES:
            prefix = library.__name__.removesuffix("_")
            if only and not any(name.partition(".")[0] == prefix for name in only):
                continue
            torch.manual_seed(0)
            for each in list(library()):
                name = f"{prefix}.{each.name}"
                if not only or prefix in only or name in only:
                    torch.manual_seed(0)
                    yield each._replace(name=name)


def images(size=32, channels=3):
    return torch.rand(3, channels, size, size)


def tokens(length=8, vocabulary=50):
    return torch.randint(3, vocabulary, (3, length))
