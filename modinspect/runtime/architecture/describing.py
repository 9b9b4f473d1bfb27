"""A model's architecture, from a few small runs whose result no seed or batch size changes.

The runs use batches of 2 and 3 whatever was given, so sizes that follow the batch show themselves.
What a module computes is taken in eval mode, where no layer is dropped.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from msgspec.structs import replace
from torch import jit

from modinspect.compare.snapshot import UNKNOWN_REST, Module, Snapshot
from modinspect.names import lineage
from modinspect.report.calls import Value
from modinspect.runtime.architecture.code_digest import digest_of
from modinspect.runtime.architecture.computations import (
    Computation,
    ComputationLog,
    ModuleSteps,
    is_torchs_own,
)
from modinspect.runtime.architecture.settings import settings_of
from modinspect.runtime.cost.batches import with_batch
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import is_inexact, value_of
from modinspect.runtime.model.tree import Tree, is_container, own_tensors, type_name
from modinspect.runtime.step import Step
from modinspect.settings.options import Options

_MOST_WIRINGS = 12  # of one operator in one module
_MEMBER = re.compile(r"\.?\d+$")


def with_architecture(
    snapshot: Snapshot, loaded: Loaded, options: Options, inputs: Inputs
) -> Snapshot:
    """For a model that is known to run on these inputs, in the mode of `options`."""
    tree = Tree(loaded.module)
    scripted = isinstance(tree.modules[0], jit.ScriptModule)
    options = replace(options, backward=not scripted, dtype=None, autocast=None)

    def logged(given: Inputs, **changes: Any) -> ComputationLog | None:
        with (
            warnings.catch_warnings(action="ignore"),
            Step(loaded, replace(options, **changes)) as step,
        ):
            made = ComputationLog(step, given)
        return None if step.error else made

    small = _resized(inputs, 0, 2)
    if small is None or (main := logged(small)) is None:
        small = inputs
        main = logged(inputs) or logged(inputs, backward=True)
    if main is None:
        return snapshot
    calm = (logged(small, mode="eval") if options.mode == "train" else None) or main
    mode = options.mode if calm is main else "eval"
    larger = [_resized(inputs, 0, 3)] if small is not inputs else []
    if any(getattr(module, "batch_first", None) is False for module in tree.modules):
        larger.append(_resized(small, 1, None))  # the batch may be the second axis
    runs = [(small, calm)]
    runs += [(i, s) for i in larger if i and (s := logged(i, mode=mode, seed=options.seed + 1))]
    if len(runs) == 1 and (again := logged(small, mode=mode, seed=options.seed + 1)):
        runs.append((small, again))
    given = [[*map(value_of, each.tensors())] for each, _ in runs]
    modules, operators = _describe(tree, options.method, main, [run for _, run in runs])
    return replace(
        snapshot,
        calls=tuple(main.calls),
        inputs=_shapes(given),
        fake=options.fake or loaded.weightless(tree),
        modules=modules,
        operators=operators,
    )


def _resized(inputs: Inputs, axis: int, size: int | None) -> Inputs | None:
    """The same samples in a batch of another size, or with one more. None if there is no batch."""
    tensors = [t for t in inputs.tensors() if t.dim() > axis]
    if not tensors or any(t.layout != torch.strided or t.is_nested for t in tensors):
        return None
    batch = tensors[0].shape[axis]
    # Indices into the batch, such as a graph's edges, would be out of range.
    if not batch or any(t.shape[axis] != batch and not is_inexact(t) for t in tensors):
        return None
    return with_batch(inputs, axis, batch, size or batch + 1, values=True)


def _describe(
    tree: Tree, method: str, main: ComputationLog, runs: list[ComputationLog]
) -> tuple[dict[str, Module], dict[str, tuple[str, ...]]]:
    sizes = {size for _, _, tensor in tree.tensors() for size in value_of(tensor).shape}
    members = {tree.fqn(m): m for m in tree.modules if m not in tree.graph_parts}
    settings = {fqn: settings_of(module, method) for fqn, module in members.items()}
    deciding = {fqn for run in runs for fqn, seen in run.modules.items() if seen.decides}
    modules, operators = {}, {}
    for fqn, module in members.items():
        if is_container(module):
            continue
        stand_ins = (fqn, *_twins(fqn, deciding, members, settings))
        shown = next((name for name in stand_ins if name in runs[0].modules), fqn)
        seen = [run.modules[shown] for run in runs if shown in run.modules]
        in_main = main.modules.get(fqn)
        outputs = _outputs(seen, sizes) if shown in runs[0].modules else None
        varies = any(each.decides for each in (*seen, in_main) if each)
        varies |= any(main.modules[n].decides for n in stand_ins if n in main.modules)
        # What only training runs, such as an auxiliary head, is known from that run.
        if not seen and in_main and fqn in main.calls:
            seen = [in_main]
        if seen and not is_torchs_own(module):
            operators[fqn] = _steps(seen)
        may_hide = UNKNOWN_REST in operators.get(fqn, ()) or not deciding.isdisjoint(
            ("", *lineage(fqn))
        )
        modules[fqn] = Module(
            type=type_name(module),
            settings=settings[fqn],
            outputs=outputs,
            varies=varies,
            wiring=_wiring(seen) if fqn in operators else None,
            code=digest_of(module, method) if may_hide and not is_torchs_own(module) else None,
        )
    return modules, operators


def _twins(
    fqn: str, deciding: set[str], members: dict[str, Any], settings: dict[str, Any]
) -> Iterator[str]:
    """The same module in other experts of the same build: which of them run is chance."""

    def build(member: str) -> object:
        return [
            (name.removeprefix(member), type_name(m), settings[name], _own_shapes(m))
            for name, m in members.items()
            if name == member or name.startswith(f"{member}.")
        ]

    around = ["", *lineage(fqn)]
    last = max((n for n, name in enumerate(around[:-1]) if name in deciding), default=len(around))
    member = next((name for name in around[last + 1 :] if _MEMBER.search(name)), None)
    if member is not None:
        stem = _MEMBER.sub("", member)
        others = (name for name in members if name != member and _MEMBER.sub("", name) == stem)
        own = build(member)
        yield from (name + fqn.removeprefix(member) for name in others if build(name) == own)


def _own_shapes(module: Any) -> list[object]:
    return [value_of(tensor).shape for tensor in own_tensors(module)]


def _outputs(seen: list[ModuleSteps], sizes: set[int | None]) -> tuple[str, ...] | None:
    runs = [each.outputs or () for each in seen]
    if seen[0].sized_by_values:
        # The rows that a router chose, or a length that was read off the data.
        runs.append(tuple(replace(v, shape=_widths(v.shape, sizes)) for v in runs[0]))
    return _shapes(runs)


def _widths(shape: tuple[int | None, ...], sizes: set[int | None]) -> tuple[int | None, ...]:
    return tuple(size if axis and size in sizes else None for axis, size in enumerate(shape))


def _shapes(runs: Sequence[Sequence[Value]]) -> tuple[str, ...] | None:
    """Such as `*x16x32`, with a star for each size that is not the same in every run."""
    if len({tuple(len(value.shape) for value in run) for run in runs}) > 1:
        return None
    return tuple(
        "x".join(
            str(sizes[0]) if len(set(sizes)) == 1 and sizes[0] is not None else "*"
            for sizes in zip(*(value.shape for value in values), strict=True)
        )
        or "scalar"
        for values in zip(*runs, strict=True)
    )


def _steps(seen: list[ModuleSteps]) -> tuple[str, ...]:
    """A module's steps, as far as every run did the same."""
    columns = zip(*(each.steps for each in seen), strict=False)
    common = [steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, columns)]
    texts = [_text(step, [each.steps[step] for each in seen]) for step in common]
    whole = all(len(each.steps) == len(common) and not each.decides for each in seen)
    return (*texts,) if whole else (*texts, UNKNOWN_REST)


def _wiring(seen: list[ModuleSteps]) -> tuple[str, ...]:
    """Without the operators that a loop over the batch, or over time, runs on ever new parts."""

    def operator(line: str) -> str:
        return line.partition("(")[0]

    first = seen[0].wiring
    unsteady = {operator(line) for each in seen for line in each.wiring.keys() ^ first.keys()}
    counts = Counter(map(operator, first))
    steady = {name for name, count in counts.items() if count <= _MOST_WIRINGS} - unsteady
    return tuple(line for line in first if operator(line) in steady)


def _text(step: Computation, settings: list[set[str]]) -> str:
    name, sources = step
    steady = all(each == settings[0] for each in settings) and len(settings[0]) <= 4
    plain = " | ".join(sorted(settings[0])) if steady else "*"
    return f"{name}({', '.join(sources)}{'; ' * bool(plain)}{plain})"
