"""Filling in what the user left open: shapes, dtypes and plain values."""

import re
import warnings
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError
from modinspect.runtime import libraries
from modinspect.runtime.inputs.layers import BATCH, FALLBACKS, Layers
from modinspect.runtime.inputs.search import Attempt, Search, Specs
from modinspect.runtime.inputs.signature import Signature
from modinspect.runtime.inputs.specs import Spec
from modinspect.runtime.inputs.tensors import LENGTHS, MASK, WHOLE_NUMBERS, make_tensors
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model import fake
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.nested import all_tensors, dtype_name, shape_of
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.runtime.step import Step
from modinspect.settings.options import Options

_PLAIN_VALUES: dict[str, object] = {"int": 1, "float": 1.0, "bool": False}
_ONE_A_SAMPLE = re.compile(r"^(t|times?|timesteps?|labels?|y|targets?|class_labels|offsets)$")
_REAL_NUMBERS = re.compile(r"^z$|noise|latent|image|img|pixel|feat|cont")
_SAMPLE_RATE = re.compile(r"^sr$|sampl\w*_rate")
_STATE = re.compile(r"^(h|h0|hx|hidden|hidden_state|state)$")
_TRIES_SHOWN = 6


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
        self._library, self._model = libraries.behind(self._root)
        self._tree = Tree(self._root)
        self._layers = Layers(self._tree)
        self._ids = safe_ids(self._root)
        self._unset = [
            argument
            for argument in signature.arguments
            if argument.required and argument.name not in fixed and argument.name not in given
        ]
        self._plain = {
            a.name: _PLAIN_VALUES[a.kind] for a in self._unset if a.kind in _PLAIN_VALUES
        }
        self._plain |= {name: 16_000 for name in self._plain if _SAMPLE_RATE.search(name)}
        if self._layers.is_recurrent and not isinstance(self._root, torch.jit.ScriptModule):
            # A recurrent layer makes its own first state.
            self._plain |= {a.name: None for a in self._unset[1:] if _STATE.search(a.name)}
        self._notes: tuple[str, ...] = ()

    def inputs(self) -> Inputs:
        if odd := [
            argument.name
            for argument in self._unset
            if argument.kind == "other" and argument.name not in self._plain
        ]:
            raise InspectError(
                f"Cannot guess {', '.join(odd)} for {self._signature.text}.\n"
                "Pass it with --value NAME=VALUE or --input-file, or name a function that "
                "returns (model, inputs)."
            )
        starts = self._starts()
        specs = starts[0]
        search = Search(self._attempt, self._layers, self._given, self._other_floats)
        guessed = any(spec.name not in self._given for spec in specs)
        lazy = any(is_lazy(tensor) for _, _, tensor in self._tree.tensors())
        if guessed and lazy and self._loaded.format == "module":
            raise InspectError(
                "A lazy module takes its sizes from its first input: pass real inputs."
            )
        advice = None
        if guessed or any(spec.dtype is None for spec in self._given.values()):
            best = search.best(starts)
            specs = best.specs
            advice = self._advice(best, search.tried) if guessed and best.blames_inputs else None
        inputs = self._make(specs)
        if not guessed and not self._plain:
            return replace(inputs, synthetic=bool(specs), notes=self._notes)
        passed = self._signature.name_all(inputs)
        optional = (a.name for a in self._signature.arguments if a.may_be_tensor or a.is_switch)
        return replace(
            inputs,
            guess=self._as_options(specs),
            synthetic=True,
            left_out=tuple(name for name in optional if name not in passed),
            advice=advice,
            notes=self._notes,
        )

    def _starts(self) -> list[Specs]:
        """Sets of specs to begin from, the likeliest first."""
        templates = [*self._layers.first_inputs(), *FALLBACKS]
        needed = [argument.name for argument in self._unset if argument.name not in self._plain]
        has_tensor = bool(self._given or all_tensors(self._fixed))
        first = next(iter(self._signature.arguments), None)
        first_name = first.name if first else "0"
        if not needed and not has_tensor and first_name not in self._fixed:
            takes_one = first.may_be_tensor if first else self._signature.more_positional
            needed = [first_name] if takes_one else []

        starts = []
        for described in (
            self._library.described_inputs(self._model) if self._options.method == "forward" else ()
        ):
            specs = {spec.name or first_name: spec for spec in described}
            if has_tensor:
                # The user chose what goes in. Only a decoder's input is still needed.
                specs = {n: s for n, s in specs.items() if n in needed or n.startswith("decoder")}
            if specs.keys() >= set(needed) or not has_tensor:
                starts.append(self._around_given(specs, next(iter(described))))
        for template in templates if not starts or needed else ():
            specs = {name: _by_name(name, template, name == first_name) for name in needed}
            starts.append(self._around_given(specs, template))
        return list(dict.fromkeys(starts))

    def _around_given(self, guessed: dict[str, Spec], template: Spec) -> Specs:
        """The user's specs with a dtype each, then the guessed ones in the user's batch size."""
        specs: list[Spec] = []
        for name, spec in self._given.items():
            fits = len(spec.shape) <= len(template.shape) and not specs
            whole = WHOLE_NUMBERS.search(name) or (
                fits and template.dtype == "int64" and not _REAL_NUMBERS.search(name)
            )
            specs.append(replace(spec, dtype=spec.dtype or ("int64" if whole else None)))
        shapes = [spec.shape for spec in specs] + [t.shape for t in all_tensors(self._fixed)]
        axis = 0 if self._layers.is_batch_first or hasattr(self._model, "main_input_name") else 1
        batch = next((shape[axis if len(shape) > 1 else 0] for shape in shapes if shape), None)
        for name, spec in guessed.items():
            if name not in self._given and name not in self._fixed:
                follows = batch is not None and spec.shape[:1] == (BATCH,)
                shape = (batch, *spec.shape[1:]) if follows else spec.shape
                specs.append(replace(spec, name=name, shape=shape))
        return tuple(specs)

    def _make(self, specs: Specs) -> Inputs:
        typed = [replace(spec, dtype=spec.dtype or self._float) for spec in specs]
        tensors = make_tensors(typed, self._ids, self._options.seed, fake=self._options.fake)
        named: dict[str, Any] = {str(s.name): t for s, t in zip(specs, tensors, strict=True)}
        self._library.arrange_values(self._model, named)
        for argument in self._signature.arguments:
            if argument.kind == "tensors" and argument.name in named:
                named[argument.name] = list(named[argument.name])
        return self._signature.arrange(self._fixed | self._plain | named)

    def _attempt(self, specs: Specs) -> Attempt:
        inputs = self._make(specs)
        with warnings.catch_warnings(action="ignore"), Step(self._loaded, self._options) as step:
            outputs = all_tensors(step.forward(inputs))
        self._notes += tuple(note for note in step.notes if note not in self._notes)
        frame = step.failed_frame
        modules = (m for m in self._tree.modules if frame and self._tree.fqn(m) == frame.fqn)
        return Attempt(
            specs=specs,
            error=step.error and (frame.error if frame else step.error),
            needs_values=step.fake_mode is not None and fake.needs_values(step.exception),
            calls=len(step.recorder.frames),
            failing_module=next(modules, None),
            failing_shapes=tuple(value.shape for value in frame.inputs) if frame else (),
            output_shape=shape_of(outputs[0]) if outputs else None,
        )

    def _as_options(self, specs: Specs) -> str:
        first = next(iter(self._signature.positional()), "0")
        words = []
        takes_ids = self._layers.fewest_rows() is not None
        for spec in specs:
            if takes_ids and spec.dtype is None:
                spec = replace(spec, dtype=self._float)  # or it would be read back as ids
            unnamed = str(spec.name).isdigit() or (len(specs) == 1 and spec.name == first)
            words.append(f"--input {replace(spec, name=None) if unnamed else spec}")
        return " ".join(words + [f"--value {name}={value}" for name, value in self._plain.items()])

    def _advice(self, best: Attempt, tried: list[Attempt]) -> str:
        lines = [f"No guess at the inputs of {self._signature.text} ran. Tried:"]
        for attempt in tried[:_TRIES_SHOWN]:
            cause = str(attempt.error).partition("\n")[0]
            lines.append(f"  {' '.join(map(str, attempt.specs))}: {cause[:160]}")
        if len(tried) > _TRIES_SHOWN:
            lines.append(f"  and {len(tried) - _TRIES_SHOWN} more")
        lines.append(f"Edit this to fit: {self._as_options(best.specs)}")
        lines.append("For a dict or real values, use --input-file or a function (model, inputs).")
        if "training" in str(best.error):
            lines.append("If it needs targets only to train, add --mode eval.")
        return "\n".join(lines)


def safe_ids(root: nn.Module) -> range:
    """Token ids that are in range for the model."""
    library, model = libraries.behind(root)
    return library.token_ids(model) or range(Layers(Tree(root)).fewest_rows() or 2)


def _by_name(name: str, template: Spec, leading: bool) -> Spec:
    """The first argument takes what the layer asks for. The name of a later one may say more."""
    batch = template.shape[1 if template.stretch == (0,) else 0]
    if _REAL_NUMBERS.search(name) and template.dtype == "int64":
        return Spec(name, template.shape)
    if leading:
        return template
    if LENGTHS.search(name) or _ONE_A_SAMPLE.search(name):
        return Spec(name, (batch,), None if name in ("t", "time") else "int64")
    if MASK.search(name):
        return Spec(name, template.shape[:2], "bool")
    return template
