"""Runs, in one match, the opcodes with which `torch.save` pickles a plain tensor.

They are most of a state dict. The stack and the memo end as if each had been run.
"""

import re
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from modinspect.formats.inert import Persistent

_INT = rb"(?:K.|M..|J....)"
_INTS = rb"(%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,8}t)" % ((_INT,) * 4)
_GET, _PUT = rb"(h.|j....)", rb"r(....)"
_KEY = b"|".join(rb"X%s\0\0\0\d{%d}" % (re.escape(bytes([n])), n) for n in range(1, 8))

# From just after the MARK that opens the arguments, to the call.
TENSOR = re.compile(
    rb"\(%s%s(%s)%s%s(%s)t%sQ" % (_GET, _GET, _KEY, _PUT, _GET, _INT, _PUT)
    + rb"(%s)%s%s%s%s" % (_INT, _INTS, _PUT, _INTS, _PUT)
    + rb"\x89%s\)R%st%sR%s" % (_GET, _PUT, _PUT, _PUT),
    re.DOTALL,
)
_SLOTS = struct.Struct("<7I").unpack


def run(
    match: re.Match[bytes], maker: Any, memo: dict[int, Any], call: Callable[[Any, Any], Any]
) -> tuple[Any, Persistent]:
    """The tensor, and its storage."""
    tag, kind, key, a, device, numel, b, offset, shape, c, strides, d, hooks, e, f, g = (
        match.groups()
    )
    a, b, c, d, e, f, g = _SLOTS(b"".join((a, b, c, d, e, f, g)))  # places in the memo
    tag, kind = memo[_number(tag)], memo[_number(kind)]
    memo[a] = key = key[5:].decode()
    memo[b] = reference = (tag, kind, key, memo[_number(device)], _number(numel))
    memo[c] = shape = _numbers(shape)
    memo[d] = strides = _numbers(strides)
    memo[e] = hooks = call(memo[_number(hooks)], ())
    storage = Persistent(reference)
    memo[f] = arguments = (storage, _number(offset), shape, strides, False, hooks)
    memo[g] = tensor = call(maker, arguments)
    return tensor, storage


@lru_cache(maxsize=4096)
def _number(opcode: bytes) -> int:
    return int.from_bytes(opcode[1:], "little", signed=opcode.startswith(b"J"))


@lru_cache(maxsize=4096)
def _numbers(opcodes: bytes) -> tuple[int, ...]:
    return tuple(map(_number, re.findall(_INT, opcodes, re.DOTALL)))
