"""What a graph computes, before and after a pass."""

import re
from typing import Any

import torch
from torch import Tensor, fx

from modinspect.errors import describe
from modinspect.runtime.graphs.capture import Captured
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.equality import changed
from modinspect.runtime.model.float32 import float32_runs_as
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import dtype_name, named_tensors, shape_of, value_of
from modinspect.runtime.private import FakeTensor
from modinspect.runtime.step import Step
from modinspect.settings.options import Options
from modinspect.text import shape_text

Outputs = list[tuple[str | None, Tensor]]

RESULTS = "modinspect_results"  # a key of node.meta

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-8}
_USUAL_TOLERANCE = 1e-4
_ROUNDING = {
    "conv": r"aten\.conv",
    "rnn": r"aten\.(lstm|gru|rnn)",
    "matmul": r"aten\.\w*(linear|mm|matmul|einsum|attention)",
}
_LEAST_SCALE = 1e-2  # a gradient that is zero on paper is all rounding


def outputs_of(
    module: fx.GraphModule, captured: Captured, options: Options
) -> tuple[Outputs, str | None]:
    """The graph's outputs, or why it failed. Each run is seeded alike, and changes no buffer."""
    how = Options(seed=options.seed, fake=captured.run.fake, device=options.device)
    with Step(Loaded(module=module, format="module"), how) as step:
        cotangents = [torch.randn(like.shape, dtype=like.dtype) for like in captured.cotangents]
        prepared = step.prepare(Inputs(args=(*captured.arguments, *cotangents)))
        run = _Run(module)
        try:
            output = run.run(*prepared.args)
        except Exception as error:
            return [], f"{run.reached} failed: {describe(error).splitlines()[0]}"
        return [(name, tensor.detach().clone()) for name, tensor in named_tensors(output)], None


class _Run(fx.Interpreter):
    """Also notes the shapes that each node has now: a pass leaves `meta` out of date."""

    reached = "Its start"

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        self.reached = f"Node {node.name}"
        result = super().run_node(node)
        node.meta[RESULTS] = tuple(value_of(tensor) for _, tensor in named_tensors(result))
        return result


def difference(expected: Outputs, found: Outputs, code: str) -> str | None:
    """The first difference that rounding does not explain. `code` is the graph's."""
    if len(expected) != len(found):
        return f"the number of tensors is {len(found)}, and was {len(expected)}."
    for index, ((name, was), (_, now)) in enumerate(zip(expected, found, strict=True)):
        what = name or (f"output {index}" if len(expected) > 1 else "the output")
        if _form(was) != _form(now):
            return f"{what} is {_form(now)}, and was {_form(was)}."
        if isinstance(was, FakeTensor):
            continue
        if gap := _gap(_plain(was), _plain(now), _tolerance(was, code)):
            return f"{what} differs by up to {gap:.3g}."
    return None


def _form(tensor: Tensor) -> str:
    return f"{shape_text(shape_of(tensor))}:{dtype_name(tensor.dtype)}"


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).cpu()


def _tolerance(output: Tensor, code: str) -> float:
    """TF32 has the digits of float16."""
    if output.dtype == torch.float32:
        used = [family for family, names in _ROUNDING.items() if re.search(names, code)]
        if any(float32_runs_as(output.device, family) != "float32" for family in used):
            return _TOLERANCES[torch.float16]
    return _TOLERANCES.get(output.dtype, _USUAL_TOLERANCE)


def _gap(was: Tensor, now: Tensor, tolerance: float) -> float:
    far = changed(was, now, tolerance, _LEAST_SCALE)
    wide = torch.promote_types(was.dtype, torch.float64)
    return (now[far].to(wide) - was[far].to(wide)).abs().max().item() if far.any() else 0
