"""Filling in what the user left open: shapes, dtypes and plain values."""

import shlex
from math import inf
from time import thread_time
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError
from modinspect.names import all_ancestors, ancestors, parent
from modinspect.runtime import libraries
from modinspect.runtime.inputs.arguments import Arguments
from modinspect.runtime.inputs.attempts import Attempt, Limits, attempt
from modinspect.runtime.inputs.repair import Repairer
from modinspect.runtime.inputs.roles import REAL_NUMBERS, TARGETS, WHOLE_NUMBERS, in_batch
from modinspect.runtime.inputs.search import Clock, Search
from modinspect.runtime.inputs.signature import Signature
from modinspect.runtime.inputs.tensors import make_tensors, safe_ids
from modinspect.runtime.loading import Loaded
from modinspect.runtime.loading.memory import memory_bytes
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, dtype_name
from modinspect.runtime.model.specs import Spec, Specs
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.settings.assignments import as_options
from modinspect.settings.options import Options
from modinspect.text import some

_TRIES_SHOWN = 6
_SECONDS_IN_EVAL = 5
_MOST_OPTIONAL, _TRIES_FOR_OPTIONAL = 6, 12
_REAL_BATCH = (
    "The sure way is a real batch. `modinspect run --save-batch batch.pt train.py` writes one for "
    "--input-file.\nA target may also be a function that returns (model, inputs)."
)
_LOSS_SWITCH = "return_loss"
_LARGE_SHARE = 0.25  # of the parameters, to be idle


class Guesser:
    """`fixed` holds arguments whose values are settled; `given`, those whose shapes are."""

    def __init__(
        self,
        loaded: Loaded,
        options: Options,
        signature: Signature,
        fixed: dict[str, Any],
        given: dict[str, Spec],
        floats: list[torch.dtype],
    ) -> None:
        self._loaded, self._options, self._signature = loaded, options, signature
        self._fixed, self._given = fixed, given
        self._float, *self._other_floats = map(dtype_name, floats)
        self._root = unwrap(loaded.module)
        self._tree = Tree(self._root)
        self._library, self._model = libraries.behind(self._root)
        self._described = described_inputs(self._root, options.method, signature)
        self._arguments = Arguments(self._root, options.method, signature, [*fixed, *given])
        self._ids = safe_ids(self._root)
        self._starts_with_ids = self._arguments.layers.starts_with_ids()
        self._has_tensor = bool(given or all_tensors(fixed))
        self._weights = self._tree.parameters()
        self._notes: dict[str, None] = {}
        self._clock = Clock()

    def inputs(self) -> Inputs:
        if odd := self._arguments.unguessable:
            values = " ".join(f"--value {name}=VALUE" for name in odd)
            raise InspectError(
                f"Cannot guess {', '.join(odd)} for {self._signature.text}.\n"
                f"Pass it: {values}\n{_REAL_BATCH}"
            )
        starts = self._starts()
        specs, advice = starts[0], None
        lazy = any(map(is_lazy, self._weights.values()))
        if self._guessed(specs) and lazy and self._loaded.format == "module":
            raise InspectError(
                "A lazy module takes its sizes from its first input: pass real inputs."
            )
        if self._guessed(specs) or any(spec.dtype is None for spec in self._given.values()):
            search = self._search(self._given)
            best = search.best(starts)
            if best.blames_inputs and not (self._has_tensor or self._arguments.needed):
                # Every argument is optional, and the model may be meant to take none.
                bare = self._attempt(())
                best = bare if bare.error is None and not bare.idle else best
            if best.error is None and not self._has_tensor:
                best = self._with_optional(best)
                self._note_idle(best)
            if best.blames_inputs and not self._guessed(specs):
                # What was added in vain would only hide the error that the user's inputs give.
                best = max(search.tried, key=lambda a: (not self._guessed(a.specs), a.reach))
            specs = best.specs
            if best.blames_inputs and self._guessed(specs):
                advice = self._advice(best, search.tried)
            if best.is_unsafe:
                raise InspectError("\n".join(filter(None, (best.error, advice))))
        is_guess = self._guessed(specs) or self._arguments.plain
        return replace(
            self._make(specs)[0],
            guess=self._as_options(specs) if is_guess and (specs or not self._has_tensor) else None,
            synthetic=bool(specs),
            advice=advice,
            notes=tuple(self._notes),
        )

    def _guessed(self, specs: Specs) -> bool:
        return any(spec.name not in self._given for spec in specs)

    def _search(self, fixed: dict[str, Spec]) -> Search:
        return Search(
            self._attempt, Repairer(self._arguments, fixed, self._other_floats), self._clock
        )

    def _starts(self) -> list[Specs]:
        """Sets of specs to begin from, the likeliest first."""
        arguments, signature = self._arguments, self._signature
        needed, given = arguments.needed, self._typed_given()
        first = next(iter(signature.arguments), None)
        name = first.name if first else "0"
        if not needed and not self._has_tensor and name not in self._fixed:
            takes_one = first.may_be_tensor if first else signature.more_positional
            needed = arguments.parts(name) if takes_one and name not in arguments.plain else []

        # The user's own tensors lead a guess as the user's shapes do.
        own = [Spec(None, tuple(t.shape)) for t in all_tensors(self._fixed) if not t.is_nested]
        lead = given or tuple(own[:1])
        if (
            lead
            and len(lead[0].shape) > 1
            and not (arguments.layers.is_batch_first or self._described)
        ):
            lead = (replace(lead[0], stretch=(0,)), *lead[1:])
        starts = []
        for described in self._described:
            specs = [
                s for s in described if s.name not in self._given and s.name not in self._fixed
            ]
            if lead:
                # The user chose what goes in. Only a decoder's input is still needed.
                wanted = (*(path.partition(".")[0] for path in needed), "decoder")
                specs = [s for s in specs if str(s.name).startswith(wanted)]
                specs = [in_batch(spec, (lead[0].shape or (1,))[0]) for spec in specs]
            filled = {n for s in specs for n in (s.name, *ancestors(str(s.name)))}
            rest = [p for p in needed if filled.isdisjoint((p, p.partition(".")[0]))]
            starts += arguments.starts((*lead, *specs), rest)
        starts += arguments.starts(lead, needed) if needed or not starts else []
        return list(dict.fromkeys(tuple(s for s in specs if s.name) for specs in starts))

    def _typed_given(self) -> Specs:
        """The user's specs, as ids where their names or the first layer show that."""
        layers, specs = self._arguments.layers, list[Spec]()
        asked = [*(s[0] for s in self._described), *layers.first_inputs(most=1), Spec(None, ())][0]
        for name, spec in self._given.items():
            role = self._arguments.role(name)
            leads = len(spec.shape) <= len(asked.shape) and not specs and asked.dtype == "int64"
            whole = WHOLE_NUMBERS.search(role) or (leads and not REAL_NUMBERS.search(role))
            specs.append(replace(spec, dtype=spec.dtype or ("int64" if whole else None)))
        return tuple(specs)

    def _with_optional(self, best: Attempt) -> Attempt:
        """Adds targets to a step in training, and whatever brings idle parameters into play."""
        arguments, mode = self._arguments, self._options.mode
        training = mode == "train" if mode else getattr(self._root, "training", False)
        names = arguments.ways_in(best.specs)
        names.sort(key=lambda name: bool(TARGETS.search(name)))  # they depend on the output
        for name in names[: _MOST_OPTIONAL - 1] + names[_MOST_OPTIONAL - 1 :][-1:]:
            for_loss = training and not self._described and TARGETS.search(name)
            # A library's config has said what its model takes, unless much stays idle.
            worth_it = self._idle_share(best) > (_LARGE_SHARE if self._described else 0)
            worth_it = worth_it and self._has_idle_tower(best)
            worth_it = worth_it and thread_time() < self._clock.deadline()
            if name not in arguments.absent(best.specs) or not (for_loss or worth_it):
                continue
            settled = {str(s.name): replace(s, dtype=s.dtype or self._float) for s in best.specs}
            fuller = self._search(settled).best([arguments.added(name, best)], _TRIES_FOR_OPTIONAL)
            gained = fuller.idle.keys() < best.idle.keys()
            if fuller.error is None and (gained or (for_loss and fuller.idle == best.idle)):
                best = fuller
        return self._with_loss(best) if training and best.idle else best

    def _with_loss(self, best: Attempt) -> Attempt:
        """Some models train their last layers only when they are asked for the loss."""
        plain = self._arguments.plain
        switches = (a.name for a in self._signature.arguments if a.is_switch)
        if _LOSS_SWITCH in switches and _LOSS_SWITCH not in self._fixed:
            plain[_LOSS_SWITCH] = True
            fuller = self._attempt(best.specs)
            if fuller.error is None and fuller.idle.keys() < best.idle.keys():
                return fuller
            del plain[_LOSS_SWITCH]
        return best

    def _has_idle_tower(self, attempt: Attempt) -> bool:
        """One idle Linear beside a required input is an option of the model, and no tower."""
        idle = {parent(name) for name in attempt.idle}
        lone = len(idle) == 1 and self._tree.by_name[idle.pop()]
        return not (type(lone) is torch.nn.Linear and self._arguments.needed)

    def _idle_share(self, attempt: Attempt) -> float:
        total = sum(t.numel() for t in self._weights.values() if not is_lazy(t))
        return sum(attempt.idle.values()) / max(total, 1)

    def _note_idle(self, best: Attempt) -> None:
        if (share := self._idle_share(best)) < _LARGE_SHARE:
            return
        names = (name for name, kind, _ in self._tree.tensors() if kind == "parameter")
        busy = all_ancestors(name for name in names if name not in best.idle)
        parts = (next((a for a in ancestors(n) if a not in busy), n) for n in best.idle)
        inputs = self._arguments.ways_in(best.specs)
        cause = f" It left out {some(inputs)}." if inputs else ""
        idle = some(list(dict.fromkeys(parts)))
        self._notes[f"The guess leaves {share:.0%} of the parameters idle: {idle}.{cause}"] = None

    def _make(self, specs: Specs) -> tuple[Inputs, dict[str, Any]]:
        """The inputs, and what in them stands for each spec."""
        typed = [replace(spec, dtype=spec.dtype or self._float) for spec in specs]
        options, role = self._options, self._arguments.role
        tensors = make_tensors(typed, self._ids, options.seed, fake=options.fake, role=role)
        named = {str(spec.name): tensor for spec, tensor in zip(specs, tensors, strict=True)}
        first = typed[0] if typed else Spec(None, ())
        is_table = len(first.shape) == 2 and tensors[0].is_floating_point()
        if is_table and self._starts_with_ids and not REAL_NUMBERS.search(role(str(first.name))):
            tensors[0].abs_().fmod_(2)  # the model takes some columns of its table as ids
        self._library.arrange_values(self._model, named)
        inputs, leaves = self._arguments.assembled(self._fixed | self._arguments.plain | named)
        return inputs, {name: leaves[name] for name in named}

    def _attempt(
        self, specs: Specs, deadline: float = inf, options: Options | None = None
    ) -> Attempt:
        # A step holds many results at once. How large the user's own inputs are is up to the user.
        limits = Limits(deadline, inf if self._has_tensor else (memory_bytes() or inf) / 16)
        tried = attempt(self._loaded, options or self._options, specs, *self._make(specs), limits)
        self._notes |= dict.fromkeys(tried.notes)
        return tried

    def _as_options(self, specs: Specs) -> str:
        first = next(iter(self._signature.positional()), "0")
        words = []
        takes_ids = self._arguments.layers.fewest_rows is not None
        for spec in specs:
            is_named_so = WHOLE_NUMBERS.search(self._arguments.role(str(spec.name)))
            if (takes_ids or is_named_so) and spec.dtype is None:
                spec = replace(spec, dtype=self._float)  # or it would be read back as ids
            unnamed = str(spec.name).isdigit() or (len(specs) == 1 and spec.name == first)
            words.append(
                f"--input {shlex.quote(str(replace(spec, name=None) if unnamed else spec))}"
            )
        return self._with_values(words)

    def _with_values(self, options: list[str]) -> str:
        return " ".join([*options, as_options("--value", self._arguments.plain)]).strip()

    def _advice(self, best: Attempt, tried: list[Attempt]) -> str:
        lines = [f"No guess at the inputs of {self._signature.text} ran. Tried:"]
        for each in tried[:_TRIES_SHOWN]:
            cause = str(each.error).partition("\n")[0]
            lines.append(f"  {' '.join(map(str, each.specs))}: {cause[:160]}")
        if len(tried) > _TRIES_SHOWN:
            lines.append(f"  and {len(tried) - _TRIES_SHOWN} more")
        lines += [self._what_to_give(best, tried), _REAL_BATCH]
        if self._options.mode is None and getattr(self._root, "training", False):
            in_eval = replace(self._options, mode="eval")
            for specs in dict.fromkeys((tried[0].specs, best.specs)):
                deadline = self._clock.deadline() + _SECONDS_IN_EVAL
                if self._attempt(specs, deadline, in_eval).error is None:
                    return "\n".join([*lines, "It does run outside training: add --mode eval."])
        return "\n".join(lines)

    def _what_to_give(self, best: Attempt, tried: list[Attempt]) -> str:
        same = [each for each in tried if each.error == best.error and each.has_no_clue]
        if best.ignores_shapes or len(same) > 2:
            unset = (a.name for a in self._signature.arguments if a.name in best.unset)
            needs = "".join(f" It needs {name}: --value {name}=VALUE" for name in unset)
            return f"The error does not seem to depend on the shapes.{needs}"
        paths = [str(spec.name) for spec in best.specs]
        paths = [path if self._arguments.is_real(path) else f"{parent(path)}.KEY" for path in paths]
        shapes = [f"--input {path}=SHAPE".replace(" 0=", " ") for path in paths]
        return f"Give the shapes: {self._with_values(shapes)}"


def described_inputs(root: Any, method: str, signature: Signature) -> list[Specs]:
    """The sets of inputs that the model's library describes, with a name for each input."""
    library, model = libraries.behind(root)
    first = signature.arguments[0].name if signature.arguments else "0"
    described = library.described_inputs(model) if method == "forward" else []
    return [tuple(replace(spec, name=spec.name or first) for spec in specs) for specs in described]
