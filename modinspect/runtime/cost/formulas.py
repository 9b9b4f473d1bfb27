"""FLOPs of the operators that multiply matrices. A multiply-add counts 2, and a bias nothing.

A formula takes the operator's result, then its positional arguments.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modinspect.runtime.private import operators as private
from modinspect.runtime.recording.operators import Args, Kwargs, operator_name

Formula = Callable[..., int]
_FORMULAS: dict[str, Formula] = {}

_HEAVY = re.compile(
    r"(\b|_)((add|badd|hsp|sspadd)?b?m[mv]|matmul|q?conv(\dd|olution)?|attention|rnn|lstm|gru"
    r"|(q|tri)?linear|fft|[cp]?dist|linalg|cholesky|(sp)?solve|geqrf|ormqr)(\b|_)"
)
_LIGHT_AFTER_ALL = re.compile(
    r"pack\b|prepack|unpack|reorder|flatten|fftfreq|_thnn_fused|vector_norm|powsum|cross|check_err"
    r"|\.dist$"
)
# Any other namespace is a library's own, and nothing says that its operators are light.
_TORCH_NAMESPACES = re.compile(r"(aten|prims|_?quantized\w*|_?c10d\w*|_dtensor|fsdp)\.")


def is_heavy(operator: Any) -> bool:
    """Whether an operator has FLOPs to count, with a formula or without."""
    name = operator_name(operator)
    if name in _FORMULAS or not _TORCH_NAMESPACES.match(name):
        return True
    return bool(_HEAVY.search(name)) and not _LIGHT_AFTER_ALL.search(name)


def counter_for(operator: Any) -> Callable[[Args, Kwargs, Any], int | None]:
    """For a heavy operator: a function of its arguments and result, giving None if unknown."""
    own = _FORMULAS.get(operator_name(operator))
    if own is None:
        formula = private.registered_formula(operator)
        return lambda args, kwargs, result: formula and formula(*args, **kwargs, out_val=result)

    def count(args: Args, kwargs: Kwargs, result: Any) -> int | None:
        for argument in args:
            if isinstance(argument, Tensor) and (argument.layout in _SPARSE or argument.is_nested):
                return None
        flops = own(result, *args)
        return flops if isinstance(flops, int) else None  # a size that depends on data

    return count


_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}


def _formula(names: str, namespace: str = "aten") -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _FORMULAS.update({f"{namespace}.{name}": formula for name in names.split()})
        return formula

    return register


@_formula("mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 linear mkldnn_linear")
@_formula("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
@_formula("linear linear_relu linear_dynamic linear_relu_dynamic matmul", "quantized")
@_formula("linear_dynamic_fp16 linear_relu_dynamic_fp16", "quantized")
def _product(result: Tensor, left: Tensor, *_: Any) -> int:
    return 2 * result.numel() * left.shape[-1]


@_formula("addmm addmm_ _addmm_activation baddbmm baddbmm_ addbmm addbmm_")
def _product_added(result: Tensor, bias: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    return 2 * left.numel() * right.shape[-1]


@_formula("addmv addmv_")
def _vector_product_added(result: Tensor, bias: Tensor, matrix: Tensor, *_: Any) -> int:
    return 2 * matrix.numel()


@_formula("addr addr_")
def _outer_product_added(result: Tensor, *_: Any) -> int:
    return 2 * result.numel()


@_formula("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
@_formula("grouped_mm_fallback", "transformers")
def _grouped_product(result: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    """A matrix of two dimensions is split among the groups, and so is used once in all."""
    if left.dim() > right.dim():
        return 2 * left.shape[-2] * right.numel()
    return 2 * left.numel() * right.shape[-1]


@_formula("linear_backward")
def _linear_backward(_: Any, input: Tensor, grad: Tensor, weight: Tensor, wanted: Any) -> int:
    return sum(wanted[:2]) * _product(grad, input)


def _convolved(output: Tensor, input: Tensor, weight: Tensor, transposed: bool) -> int:
    return 2 * (input if transposed else output).numel() * weight.shape[1:].numel()


@_formula("convolution _convolution convolution_overrideable")
def _convolution(result: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> int:
    return _convolved(result, input, weight, transposed=rest[4])


@_formula("mkldnn_convolution cudnn_convolution cudnn_convolution_relu _slow_conv2d_forward")
@_formula("cudnn_convolution_add_relu miopen_convolution _mps_convolution")
def _plain_convolution(result: Tensor, input: Tensor, weight: Tensor, *_: Any) -> int:
    return _convolved(result, input, weight, transposed=False)


@_formula("convolution_backward")
def _convolution_backward(_: Any, grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> int:
    """Each gradient costs what forward did. torch's formula forgets the groups for the weight's."""
    transposed, wanted = rest[4], rest[7]
    return sum(wanted[:2]) * _convolved(grad, input, weight, transposed)


@_formula("conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu", "quantized")
@_formula("conv_transpose1d conv_transpose2d conv_transpose3d", "quantized")
def _quantized_convolution(result: Tensor, input: Tensor, packed: Any, *_: Any) -> int:
    return _convolved(result, input, packed.weight(), packed.transpose())


@_formula("conv_tbc")
def _time_first_convolution(result: Tensor, input: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * result.numel() * weight.shape[:2].numel()


_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]


@_formula(" ".join(_FUSED_ATTENTION) + " _scaled_dot_product_attention_math_for_mps")
@_formula("flex_attention", "higher_order")
def _attention(result: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    """Scores, then values. A mask saves nothing, as with the math kernel."""
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


@_formula(" ".join(f"{name}_backward" for name in _FUSED_ATTENTION))
def _attention_backward(result: Any, grad: Tensor, query: Tensor, key: Tensor, *rest: Any) -> int:
    """Two gradients for each product, and the scores once more, as they were not kept."""
    return 2 * _attention(result, query, key, *rest) + 2 * query.numel() * key.shape[-2]


@_formula("flex_attention_backward", "higher_order")
def _flex_attention_backward(result: Any, *args: Any) -> int:
    return _attention_backward(result, None, *args)


@_formula("_cudnn_rnn miopen_rnn")
def _recurrent(result: Any, input: Tensor, weights: list[Tensor], *_: Any) -> int:
    """Each token goes once through each weight matrix, of every layer and direction."""
    return 2 * input.shape[:-1].numel() * sum(w.numel() for w in weights if w.dim() == 2)


@_formula("_cudnn_rnn_backward miopen_rnn_backward")
def _recurrent_backward(result: Any, *args: Any) -> int:
    weight_gradients = args[-1][3]
    return (1 + bool(weight_gradients)) * _recurrent(result, *args)


@_formula("_lstm_mps")
def _mps_lstm(result: Any, input: Tensor, state: Any, weights: list[Tensor], *_: Any) -> int:
    return _recurrent(result, input, weights)


@_formula("lstm_mps_backward")
def _mps_lstm_backward(result: Any, *args: Any) -> int:
    """This kernel has no mask of wanted gradients, so it computes them all."""
    input, weights = args[5], args[8]
    return 2 * _recurrent(result, input, weights)


@_formula("mkldnn_rnn_layer")
def _recurrent_layer(result: Any, input: Tensor, *weights: Tensor) -> int:
    return _recurrent(result, input, weights[:2])


@_formula("mkldnn_rnn_layer_backward")
def _recurrent_layer_backward(result: Any, *args: Any) -> int:
    """This kernel computes every gradient, wanted or not."""
    return 2 * _recurrent_layer(result, *args)
