"""The values in what a model returns, as tensors that can be compared."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modinspect.runtime import private
from modinspect.runtime.model.equality import plain
from modinspect.runtime.model.nested import all_tensors, named_tensors, plain_objects

Named = list[tuple[str | None, Tensor]]


class Values(NamedTuple):
    outputs: Named
    cache: Named  # by the name of its class

    def copied(self) -> "Values":
        """To the CPU. Where a sparse or ragged output has its values is a further output."""
        with private.unwatched():
            places = [(f"places of {n or 'an output'}", _places(t)) for n, t in self.outputs]
            outputs = [*self.outputs, *((n, t) for n, t in places if t is not None)]
            return Values(_on_cpu(outputs), _on_cpu(self.cache))


def returned_by(output: Any) -> Values:
    """Also what an object keeps in its lists."""
    output = _numbers_as_tensors(output)
    named, cache = named_tensors(output), list[tuple[str | None, Tensor]]()
    shown = {id(tensor) for _, tensor in named}
    for each in plain_objects(output):
        kind = type(each).__name__
        hidden = [(kind, tensor) for tensor in all_tensors(each) if id(tensor) not in shown]
        (cache if "Cache" in kind else named).extend(hidden)
    return Values(*([(n, t) for n, t in part if not t.is_meta] for part in (named, cache)))


def comparable(tensor: Tensor) -> Tensor:
    values = plain(tensor)
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _on_cpu(named: Named) -> Named:
    return [(name, comparable(tensor).to("cpu", copy=True)) for name, tensor in named]


def _places(tensor: Tensor) -> Tensor | None:
    if tensor.is_nested:
        return torch.tensor([part.shape for part in tensor.unbind()])
    return tensor.to_sparse_coo().coalesce().indices() if "sparse" in str(tensor.layout) else None


def _numbers_as_tensors(output: Any) -> Any:
    """A model may return a plain number or an array, which is an output all the same."""
    if isinstance(output, torch.SymInt):  # a size, during an export
        return torch.full((), output, dtype=torch.int64)  # type: ignore[call-overload]
    if isinstance(output, int) and output.bit_length() > 63:  # such as a seed or a hash
        output = float(output)
    is_array = isinstance(output, np.ndarray) and output.dtype.kind in "biufc"
    if is_array or isinstance(output, int | float | np.number | np.bool_):
        return torch.tensor(np.array(output))
    if type(output) in (tuple, list):
        return [_numbers_as_tensors(item) for item in output]
    if isinstance(output, Mapping):
        return {key: _numbers_as_tensors(item) for key, item in output.items()}
    names = getattr(type(output), "_fields", ()) if isinstance(output, tuple) else ()
    if dataclasses.is_dataclass(type(output)):
        names = [field.name for field in dataclasses.fields(output)]
    return {name: _numbers_as_tensors(getattr(output, name, None)) for name in names} or output
