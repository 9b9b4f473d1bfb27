"""Choosing the inputs: the user's, then the model's own, then a guess for what is left."""

import difflib
import shlex
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import InspectError
from modinspect.runtime import libraries
from modinspect.runtime.inputs.files import read_inputs
from modinspect.runtime.inputs.guess import Guesser, safe_ids
from modinspect.runtime.inputs.signature import Signature, signature_of
from modinspect.runtime.inputs.specs import Spec, parse_spec
from modinspect.runtime.inputs.tensors import make_tensors
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, dtype_name, map_tensors
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.settings.options import Options

_BATCH_NAMES = ("batch", "data", "sample", "inputs", "features")


def resolve_inputs(loaded: Loaded, options: Options, given: Inputs | None = None) -> Inputs:
    """`given` is what a Python caller passed, which is used as it is."""
    if given is not None:
        return replace(given, kwargs=given.kwargs | options.value, movable=False)
    specs = [parse_spec(text) for text in options.input]
    loaded.method(options.method)
    root = unwrap(loaded.module)
    signature = signature_of(root, options.method)
    floats = _float_dtypes(Tree(root))

    held = loaded.inputs
    if held is None and options.method == "forward":
        held = libraries.owner(root).example_inputs(root)
    if options.input_file:
        read = read_inputs(options.input_file, floats[0], trust=options.trust)
        held = _from_file(read, signature)
    elif held is not None and not options.fake and any(t.is_meta for t in all_tensors(held.args)):
        held = _with_values(held, signature, safe_ids(root), options.seed)
    if held is not None and not specs and not options.value and not options.input_file:
        return held

    _check_names(signature, "--value", options.value)
    _check_names(signature, "--input", [spec.name for spec in specs if spec.name])
    fixed = signature.name_all(held) if held else {}
    if specs and not options.input_file:
        # The model's own tensors would not go with the user's shapes. Its other arguments do.
        fixed = {name: value for name, value in fixed.items() if not all_tensors(value)}
    fixed |= options.value
    named = _name_specs(specs, signature, fixed)
    fixed = {name: value for name, value in fixed.items() if name not in named}
    return Guesser(loaded, options, signature, fixed, named, floats).inputs()


def _float_dtypes(tree: Tree) -> list[torch.dtype]:
    """Those that the model may take, the likeliest first. Complex weights often see real data."""
    dtypes = dict.fromkeys(t.dtype for _, kind, t in tree.tensors() if kind == "parameter")
    real = [d for d in dtypes if d.is_floating_point and d.itemsize > 1]
    complex_ = [d for d in dtypes if d.is_complex]
    return [*real, *complex_, *([] if real else [torch.float32])]


def _with_values(held: Inputs, signature: Signature, ids: range, seed: int) -> Inputs:
    """Seeded values for inputs of which only the shapes were stored."""
    named = signature.name_all(held)
    hollow = {id(t): (name, t) for name, value in named.items() for t in all_tensors(value)}
    specs = [Spec(name, tuple(t.shape), dtype_name(t.dtype)) for name, t in hollow.values()]
    filled = dict(zip(hollow, make_tensors(specs, ids, seed, fake=False), strict=True))
    args, kwargs = map_tensors(lambda tensor: filled[id(tensor)], (held.args, held.kwargs))
    advice = "Only the shapes of the inputs were stored. For real values, use --input-file."
    return Inputs(args=args, kwargs=kwargs, synthetic=True, advice=advice)


def _from_file(inputs: Inputs, signature: Signature) -> Inputs:
    """A dict is keywords, unless forward takes a single batch dict."""
    names = {argument.name for argument in signature.arguments}
    required = [argument for argument in signature.arguments if argument.required]
    if inputs.kwargs and not inputs.args and names.isdisjoint(inputs.kwargs) and len(required) == 1:
        (only, *others) = inputs.kwargs.values()
        as_batch = others or not isinstance(only, Tensor) or required[0].name in _BATCH_NAMES
        return Inputs(args=(inputs.kwargs if as_batch or required[0].kind == "other" else only,))
    return inputs


def _check_names(signature: Signature, option: str, names: Any) -> None:
    known = [argument.name for argument in signature.arguments]
    for name in names:
        if name not in known and not signature.more_keywords:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise InspectError(f"{option} {name}: {signature.text} takes no such argument.{hint}")


def _name_specs(specs: list[Spec], signature: Signature, fixed: dict[str, Any]) -> dict[str, Spec]:
    """Unnamed specs fill the free arguments from the left."""
    taken = {spec.name for spec in specs} | fixed.keys()
    free = [a.name for a in signature.arguments if a.name not in taken]
    if signature.more_positional:
        first = len(signature.positional())
        extra = (str(index) for index in range(first, first + len(specs) + len(fixed)))
        free = [name for name in (*signature.positional(), *extra) if name not in taken]
    named: dict[str, Spec] = {}
    for spec in specs:
        if spec.name is None and not free:
            typed = " ".join(f"--input {shlex.quote(str(spec))}" for spec in specs)
            raise InspectError(f"{signature.text} has no argument left for {typed}.")
        name = spec.name or free.pop(0)
        if name in named:
            raise InspectError(f"--input {name} is given twice.")
        named[name] = replace(spec, name=name)
    return named
