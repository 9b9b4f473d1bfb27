"""Choosing the inputs: the user's, then the model's own, then a guess for what is left."""

import shlex
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import InspectError
from modinspect.names import ancestors
from modinspect.runtime import libraries
from modinspect.runtime.inputs.files import read_inputs
from modinspect.runtime.inputs.guess import Guesser, described_inputs
from modinspect.runtime.inputs.roles import TARGETS
from modinspect.runtime.inputs.signature import Signature, signature_of
from modinspect.runtime.inputs.specs import parse_spec
from modinspect.runtime.inputs.tensors import make_tensors, safe_ids
from modinspect.runtime.inputs.usage import HOLDERS, Usage
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, dtype_name, map_tensors
from modinspect.runtime.model.specs import Spec
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.settings.assignments import suggestion
from modinspect.settings.options import Options

_BATCH_INDEX = "batch_idx"


def resolve_inputs(loaded: Loaded, options: Options, given: Inputs | None = None) -> Inputs:
    """`given` is what a Python caller passed, which is used as it is."""
    loaded.method(options.method)
    signature = signature_of(unwrap(loaded.module), options.method)
    if given is None:
        inputs = _chosen(loaded, options, signature)
    else:
        inputs = replace(given, kwargs=given.kwargs | options.value, movable=False)
    passed = signature.name_all(inputs)
    unset = [argument for argument in signature.arguments if passed.get(argument.name) is None]
    if any(a.name == _BATCH_INDEX and a.required and a.name not in passed for a in unset):
        inputs = replace(inputs, kwargs=inputs.kwargs | {_BATCH_INDEX: 0})
    # A user who leaves a switch alone has chosen its branch. A guess has not.
    optional = (a for a in unset if a.may_be_tensor or (a.is_switch and inputs.guess))
    return replace(inputs, left_out=tuple(a.name for a in optional if not a.required))


def wants_targets(loaded: Loaded, inputs: Inputs) -> bool:
    """Whether the inputs lack the targets without which the model's own loss does not run.

    A library's model takes labels for convenience, and is whole without them.
    """
    library, model = libraries.behind(loaded.module)
    return any(map(TARGETS.search, inputs.left_out)) and not library.described_inputs(model)


def _chosen(loaded: Loaded, options: Options, signature: Signature) -> Inputs:
    specs = [parse_spec(text) for text in options.input]
    root = unwrap(loaded.module)
    floats = _float_dtypes(Tree(root))

    held = loaded.inputs and _as_batch(loaded.inputs, signature, options.method != "forward")
    if held is None and options.method == "forward":
        held = libraries.owner(root).example_inputs(root)
    if options.input_file:
        read = read_inputs(options.input_file, floats[0], trust=options.trust)
        held = _as_batch(read, signature)
    elif held is not None and not options.fake and any(t.is_meta for t in all_tensors(held.args)):
        held = _with_values(held, signature, safe_ids(root), options.seed)
    if held is not None and not specs and not options.value and not options.input_file:
        return held

    # A library may keep in a dict what others take as keywords.
    described = described_inputs(root, options.method, signature)[:1] if specs else []
    keys = {str(s.name).rpartition(".")[2]: s.name for each in described for s in each}
    specs = [replace(spec, name=keys.get(str(spec.name), spec.name)) for spec in specs]
    _check_names(signature, "--value", options.value)
    _check_names(signature, "--input", [spec.name for spec in specs if spec.name])
    fixed = signature.name_all(held) if held else {}
    if specs and not options.input_file:
        # The model's own tensors would not go with the user's shapes. Its other arguments do.
        fixed = {name: value for name, value in fixed.items() if not all_tensors(value)}
    fixed |= options.value
    usage = Usage(root, options.method)
    usage.paths |= {str(name): None for name in keys.values()}
    named = _name_specs(specs, signature, fixed, usage)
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
    empty = {id(t): (name, t) for name, value in named.items() for t in all_tensors(value)}
    specs = [Spec(name, tuple(t.shape), dtype_name(t.dtype)) for name, t in empty.values()]
    filled = dict(zip(empty, make_tensors(specs, ids, seed, fake=False), strict=True))
    args, kwargs = map_tensors(lambda tensor: filled[id(tensor)], (held.args, held.kwargs))
    advice = "Only the shapes of the inputs were stored. For real values, use --input-file."
    return Inputs(args=args, kwargs=kwargs, synthetic=True, advice=advice)


def _as_batch(inputs: Inputs, signature: Signature, may_be: bool = True) -> Inputs:
    """A dict is keywords and a tuple is arguments, unless the method takes a single batch."""
    names = {argument.name for argument in signature.arguments}
    required = [a for a in signature.arguments if a.required and a.name != _BATCH_INDEX]
    if not may_be or len(required) != 1:
        return inputs
    if inputs.kwargs and not inputs.args and names.isdisjoint(inputs.kwargs):
        (only, *others) = inputs.kwargs.values()
        as_batch = others or not isinstance(only, Tensor) or HOLDERS.fullmatch(required[0].name)
        return Inputs(args=(inputs.kwargs if as_batch or required[0].kind != "tensor" else only,))
    only_tensors = len(inputs.args) > 1 and all(isinstance(each, Tensor) for each in inputs.args)
    if only_tensors and required[0].name == "batch" and names <= {"batch", _BATCH_INDEX}:
        return Inputs(args=(inputs.args,))
    return inputs


def _check_names(signature: Signature, option: str, names: Any) -> None:
    known = [argument.name for argument in signature.arguments]
    for path in names:
        name = path.partition(".")[0]
        is_extra = signature.more_positional if name.isdigit() else signature.more_keywords
        if name not in known and not is_extra:
            hint = suggestion(name, known)
            raise InspectError(f"{option} {path}: {signature.text} takes no such argument.{hint}")
        if clash := next((outer for outer in ancestors(path) if outer in names), None):
            raise InspectError(f"{option} {path}: {clash} is given as a whole too.")


def _name_specs(
    specs: list[Spec], signature: Signature, fixed: dict[str, Any], usage: Usage
) -> dict[str, Spec]:
    """Unnamed specs fill the free arguments from the left."""
    taken = {spec.name for spec in specs} | fixed.keys()
    parts = (usage.parts(a.name) for a in signature.arguments if a.name not in taken)
    free = [name for names in parts for name in names if name not in taken]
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
