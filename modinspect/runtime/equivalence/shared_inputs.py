"""Inputs that both models take."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from modinspect.errors import InspectError
from modinspect.runtime.equivalence.closeness import Tolerance, closest
from modinspect.runtime.equivalence.precision import coarsest
from modinspect.runtime.equivalence.sides import RunFailed, Side
from modinspect.runtime.inputs.resolve import resolve_inputs
from modinspect.runtime.inputs.signature import Signature
from modinspect.runtime.model.inputs import Inputs

_OPTIONAL_MASK = re.compile(r"((attention|attn|(src_)?(key_)?padding|pad|input|src)_)?mask")
_EXAMPLES_ONLY = ("pt2", "onnx")  # the inputs that these formats hold show only shapes


class SharedInputs(NamedTuple):
    """The same tensors, in the arguments by which each model takes them."""

    first: Inputs
    second: Inputs
    are_fixed: bool = False  # the user gave the values

    def changed(self, tensors: dict[int, Tensor]) -> "SharedInputs":
        """With other tensors, by the id of those that they replace."""
        first, second = (each.mapped(lambda t: tensors.get(id(t), t)) for each in self[:2])
        return self._replace(first=first, second=second)


def shared_inputs(first: Side, second: Side, given: Inputs | None) -> SharedInputs:
    """Inputs that come with a model go before guessed ones."""

    def rank(side: Side) -> int:
        if side.loaded.format == "onnx" and (
            given or side.options.input or side.options.input_file
        ):
            return 3  # the user's names and dtypes are the other model's
        return 2 if side.loaded.inputs is None else side.loaded.format in _EXAMPLES_ONLY

    failures: list[InspectError] = []
    both = [(first, second), (second, first)][: 1 if first.loaded is second.loaded else 2]
    for side, other in sorted(both, key=lambda sides: rank(sides[0])):
        try:
            own = resolve_inputs(side.loaded, replace(side.options, dtype=None), given)
        except InspectError as error:
            failures.append(InspectError(f"{side.name}: {error}"))
            continue
        by_user = rank(side) == 0 or given is not None or side.options.input_file is not None
        for kept, passed in _translations(own, side.signature, other.signature):
            try:
                side.accept(kept)
                other.accept(passed)
            except RunFailed as error:
                failures.append(error)
            else:
                pair = (kept, passed) if side is first else (passed, kept)
                found = SharedInputs(*pair, are_fixed=by_user and not own.synthetic)
                return found if found.are_fixed else _with_mask(first, second, found)
    hint = "Both must run on the same inputs. Give them with --input or --input-file."
    raise InspectError(f"{failures[0]}\n{hint}")


def optional_mask(side: Side, inputs: Inputs) -> str | None:
    """The argument for a padding mask that these inputs leave out."""
    passed = side.signature.name_all(inputs)
    names = [a.name for a in side.signature.arguments if _OPTIONAL_MASK.fullmatch(a.name)]
    if any(name in passed for name in names):
        return None
    return min(names, key=lambda name: not re.search("pad|attention", name), default=None)


def _with_mask(first: Side, second: Side, shared: SharedInputs) -> SharedInputs:
    """Adds a mask that hides nothing, where both take one, so that a trial can pad with it."""
    names = optional_mask(first, shared.first), optional_mask(second, shared.second)
    name, other_name = names[0], names[1] or second.signature.more_keywords * (names[0] or "")
    lead = next(iter(shared.first.tensors()), None)
    if not (name and other_name and lead is not None and lead.dim() in (2, 3) and lead.numel()):
        return shared

    def adding(mask: Tensor) -> SharedInputs:
        return shared._replace(
            first=replace(shared.first, kwargs=shared.first.kwargs | {name: mask}),
            second=replace(shared.second, kwargs=shared.second.kwargs | {other_name: mask}),
        )

    tolerance = Tolerance(coarsest(first.first_pass.signs_of_precision))
    plain = first.returns(shared.first, compiled=False).outputs
    dtype = torch.int64 if name == "attention_mask" else torch.bool
    for shape in dict.fromkeys((lead.shape[:2], lead.shape[1::-1])):
        for mask in (torch.ones(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)):
            padded = mask.clone()
            padded[-1, -1] = not mask[-1, -1]
            with suppress(RunFailed):
                # A mask that hides nothing may be passed over, whatever its shape.
                first.returns(adding(padded).first, compiled=False)
                masked = first.returns(adding(mask).first, compiled=False).outputs
                pairs = zip(plain, masked, strict=False)
                if all(closest(was, now, tolerance)[0].agrees for (_, was), (_, now) in pairs):
                    second.returns(adding(mask).second, compiled=False)
                    return adding(mask)
    return shared


def _translations(
    inputs: Inputs, source: Signature, target: Signature
) -> Iterator[tuple[Inputs, Inputs]]:
    """By name where both have it, and else by position. A guess drops what only one takes."""
    named = source.name_all(inputs)
    known = {argument.name for argument in target.arguments}
    free = [a for a in target.arguments if a.name not in named and not a.keyword_only]
    slots = (a.name for a in free if a.required or a is target.arguments[0])
    names = {name: name if name in known else next(slots, None) for name in named}
    passed = target.arrange({new: named[name] for name, new in names.items() if new})
    shared = replace(inputs, args=passed.args, kwargs=passed.kwargs)
    if None not in names.values():
        yield inputs, shared
    if None in names.values() or target.more_positional:
        yield inputs, inputs
    if None in names.values() and any(names.values()) and inputs.guess is not None:
        kept = source.arrange({name: named[name] for name, new in names.items() if new})
        words = inputs.guess.replace(" --", "\n--").split("\n")
        guess = " ".join(w for w in words if names.get(w.split()[-1].partition("=")[0], True))
        yield replace(inputs, args=kept.args, kwargs=kept.kwargs, guess=guess), shared
