"""The precision in which a model really runs, and how much error each precision explains."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from modinspect.runtime.architecture.operations import Operation
from modinspect.runtime.model.float32 import float32_runs_as
from modinspect.runtime.model.nested import dtype_name, tensors_among


class Limits(NamedTuple):
    rtol: float  # of one element, or of a quantized tensor's norm
    spread: float  # of a channel's error, as a share of its spread
    rounding: float  # what storing a result loses, as a share of its size
    gradient: float  # of a gradient's norm. A ReLU that switches moves it far more than an output.
    divergence: float = 0.0  # of scores, in nats
    angle: float = 0.0  # of embeddings, as 1 - cosine


# From the finest to the coarsest. `python -m benchmarks.shipping` tests them on real models.
LIMITS = {
    "float64": Limits(1e-9, 1e-7, 1e-14, 1e-7),
    "float32": Limits(2e-5, 5e-4, 1e-6, 5e-3),
    "tf32": Limits(5e-3, 0.05, 1e-3, 0.1, 2e-3, 5e-4),
    "float16": Limits(5e-3, 0.05, 1e-3, 0.1, 2e-3, 5e-4),
    "bfloat16": Limits(4e-2, 0.25, 8e-3, 0.3, 0.02, 5e-3),
    "int8": Limits(8e-2, 0.5, 2e-2, 0.4, 0.05, 0.05),
    "float8": Limits(2e-1, 0.5, 4e-2, 0.4, 0.05, 0.05),
    "int4": Limits(3e-1, 0.6, 6e-2, 0.5, 0.05, 0.05),
}
FINE = ("float64", "float32")
QUANTIZED = ("int8", "float8", "int4")
CALIBRATED = {"quantize_per_tensor", "QuantizeLinear"}  # the operators of static quantization

# What the name of a dtype, an operator or a class of weights says. The first that fits counts.
_NAMES = {
    "float16": r"^float16$|_fp16$",
    "int4": r"int[1-7](?!\d)|[24]bit|nf4|float4|nvfp4|nbits|bnb4",
    "float8": r"float8",
    "int8": r"^qu?int|int8|_dynamic$|quantize|^qlinear|integer$|_byte$|int_mm",
    "bfloat16": r"^bfloat16$",
    "float32": r"^float32$|^complex64$",
    "float64": r"^float64$|^complex128$",
}
_PACKED_IN_4_BITS = re.compile(r"(qweight|weight_packed)$")
_FAMILIES = {
    "conv": re.compile(r"conv"),
    "rnn": re.compile(r"^(lstm|gru|rnn_\w+)$"),
    "matmul": re.compile(r"^(bi)?linear$|^matmul$|^(b?addb?mm|einsum|tensordot)$|attention"),
}


def coarsest(names: Iterable[str]) -> str:
    """Of dtypes, operators and classes. Those that tell nothing are passed over."""
    kinds = {name if name in LIMITS else _precision_of(name.lower()) for name in names}
    return next((kind for kind in reversed(LIMITS) if kind in kinds), "float32")


def _precision_of(name: str) -> str | None:
    return next((kind for kind, pattern in _NAMES.items() if re.search(pattern, name)), None)


def signs_of(operation: Operation, weights: Collection[tuple[str, Tensor]]) -> Iterator[str]:
    """Names for `coarsest`. `weights` are the operands that the model holds."""
    results = [tensor for tensor in tensors_among(operation.result) if tensor.dim()]
    yield from (dtype_name(t.dtype) for t in results if t.is_floating_point() or t.is_quantized)
    if results and operation.name not in LIMITS:
        yield operation.name
    for name, weight in weights if results else ():
        yield from _stored_in(weight)
        if _PACKED_IN_4_BITS.search(name) and weight.dtype in (torch.uint8, torch.int32):
            yield "int4"
    if results and results[0].dtype == torch.float32:
        families = (family for family, names in _FAMILIES.items() if names.search(operation.name))
        yield from (float32_runs_as(results[0].device, family) for family in families)


def _stored_in(weight: Tensor) -> Iterator[str]:
    """torchao's weights claim to be floats, and bitsandbytes packs two numbers into a byte."""
    if weight.dim() > 1 and (weight.is_floating_point() or weight.dtype == torch.int8):
        yield dtype_name(weight.dtype)
    yield type(weight).__name__
    if flatten := getattr(weight, "__tensor_flatten__", None):
        yield str(getattr(weight, "target_dtype", ""))
        for name in flatten()[0]:
            if isinstance(inner := getattr(weight, name), Tensor):
                yield from _stored_in(inner)
