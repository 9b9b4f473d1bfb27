"""`[NAME=]SHAPE[:DTYPE]`, as people type it."""

import re

import torch

from modinspect.errors import InspectError
from modinspect.runtime.model.nested import dtype_name
from modinspect.runtime.model.specs import Spec

_EXAMPLE = "Write it as [NAME=]SHAPE[:DTYPE], such as 2x3x224x224 or input_ids=1x32:int64."
_SHORT_DTYPES = {"fp": "float", "f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_DTYPE_WORDS = {"int": "int64", "boolean": "bool", "byte": "uint8"}


def parse_spec(text: str) -> Spec:
    name, equals, rest = (part.strip() for part in text.strip().strip("'\"").rpartition("="))
    if equals and not re.fullmatch(r"[^\W\d]\w*(\.[^.\s]+)*|\d+(\.[^.\s]+)+", name):
        raise InspectError(f"--input {text}: {name!r} is not an argument's name. {_EXAMPLE}")
    shape, colon, dtype = rest.partition(":")
    return Spec(name or None, _shape(shape, text), _dtype(dtype, text) if colon else None)


def _shape(typed: str, text: str) -> tuple[int, ...]:
    inner = typed.strip().removeprefix("torch.Size")
    if inner.lower() in ("scalar", "()", "[]", "([])"):
        return ()
    sizes = re.split(r"\s*[xX×,*]\s*|\s+", inner.strip("()[] ").removesuffix(","))
    for size in sizes:
        if not re.fullmatch(r"[0-9]+", size):
            what = f"{size!r} is not a size" if size else "a size is missing"
            raise InspectError(f"--input {text}: {what}. {_EXAMPLE}")
        if size.startswith("0"):
            why = "a size must be at least 1" if size == "0" else "write sizes with no separators"
            raise InspectError(f"--input {text}: {why}. {_EXAMPLE}")
    return tuple(map(int, sizes))


def _dtype(typed: str, text: str) -> str:
    word = typed.strip().lower()
    word = _DTYPE_WORDS.get(word, word.removeprefix("torch."))
    if short := re.fullmatch(r"(fp|f|bf|i|u)(\d+)", word):
        word = _SHORT_DTYPES[short[1]] + short[2]
    dtype = vars(torch).get(word)
    if not isinstance(dtype, torch.dtype):
        raise InspectError(
            f"--input {text}: {typed.strip()!r} is not a dtype. Try float32, int64 or bool."
        )
    return dtype_name(dtype)
