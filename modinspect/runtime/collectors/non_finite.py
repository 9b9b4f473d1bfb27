"""Following a NaN or an infinity back to the operator in which it began."""

import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, float16
from torch.nn.parameter import is_lazy

from modinspect.facts.behaviour import NonFinite
from modinspect.runtime.events import Ended
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.equality import plain
from modinspect.runtime.model.nested import all_tensors, is_inexact, tensors_among
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.session import on_any_rank
from modinspect.runtime.model.storages import storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.private.operators import view_base
from modinspect.runtime.probes.experiment import Experiment
from modinspect.runtime.probes.first_step import Forwarded, StepCollector, trainable
from modinspect.runtime.probes.runs import Runs, from_steps
from modinspect.runtime.recording.operators import OperatorRan, OperatorWatch, operator_name
from modinspect.settings.options import Mode

_UNFILLED = re.compile(r"aten\.(new_)?empty\w*")
_HAS_A_DOMAIN = re.compile(r"aten\.(log|log2|log10|log1p|r?sqrt|acos|asin)_?")
_HAS_A_POLE = re.compile(r"aten\.(log\w*|div|reciprocal|rsqrt|pow)_?")
_FILLING = re.compile(
    r"aten\.\w*(fill|full|where|scalar_tensor|lift_fresh|pad|scatter|index_put)\w*"
)


class _Origin(NamedTuple):
    nan: bool  # whether the tensor that carries this origin holds a NaN
    mask: bool  # -inf that was put there on purpose
    fqn: str = ""
    operator: str | None = None
    backward: bool = False
    tensor: str | None = None
    overflow: bool = False


class _Ends(StepCollector):
    """Whether the outputs and the gradients of a first step are all finite."""

    finite = True

    @on(Forwarded)
    def forwarded(self, event: Forwarded) -> None:
        self._check(all_tensors(event.output))

    @on(Ended)
    def ended(self, event: Ended) -> None:
        self._check(
            [t.grad for t in trainable(self.first.step.tree).values() if t.grad is not None]
        )

    def _check(self, tensors: list[Tensor]) -> None:
        self.finite &= not self.first.experiment.has_values or all(map(is_finite, tensors))


def is_finite(tensor: Tensor) -> bool:
    if not is_inexact(tensor) or is_lazy(tensor) or tensor.is_meta:
        return True
    values = plain(tensor)
    # A finite sum proves it in one pass, with no temporary.
    return bool(values.sum().isfinite() or values.isfinite().all())


@from_steps("train", "eval", watching=_Ends)
def non_finite(runs: Runs) -> NonFinite | None:
    runs.experiment.require_values()
    for first in runs.whose_forward_ran():
        if on_any_rank(not first.bus.collected(_Ends).finite):
            first.experiment.require_operators()
            found = _followed_back(first.experiment, first.mode)
            if on_any_rank(found is not None):
                return found
    return None


def _followed_back(experiment: Experiment, mode: Mode) -> NonFinite | None:
    """Repeat a step that showed one, now looking at the result of every operator."""
    with experiment.step(mode) as step:
        tracer, prepared = _Tracer(step.tree), step.prepare(experiment.inputs)
        named = list(step.tree.tensors())
        for name, kind, tensor in named:
            tracer.start(tensor, name, may_be_mask=kind != "parameter" or not tensor.requires_grad)
        for tensor in prepared.tensors():
            tracer.start(tensor, None, may_be_mask=True)
        with OperatorWatch(step.recorder, after=[tracer.saw]):
            output = step.call(prepared)
            if mode == "train":
                step.backward(output)
        if on_any_rank(bool(tracer.bad_weights)) and not tracer.bad_weights:
            return None  # the rank that holds that part of the weight will name it
        ends: list[tuple[str | None, Tensor]] = [(None, t) for t in all_tensors(output)]
        ends += [(name, t.grad) for name, _, t in named if t.is_leaf and t.grad is not None]
        for gradient, tensor in ends:
            origin = None if is_finite(tensor) else tracer.origin(tensor) or _held(tensor)
            if origin is not None and not origin.mask:
                return NonFinite(
                    value="NaN" if _has_nan(tensor) else "infinity",
                    gradient=gradient,
                    mode=None if experiment.loaded.fixed_mode else mode,
                    fqn=origin.fqn,
                    operator=origin.operator,
                    backward=origin.backward,
                    tensor=origin.tensor,
                    overflow=origin.overflow,
                    any_input=_is_out_of_domain(origin, experiment),
                )
    return None


def _is_out_of_domain(origin: _Origin, experiment: Experiment) -> bool:
    """Token ids have no scale that a guess could get wrong, so the operand is the model's doing."""
    takes_ids = bool(experiment.tensors) and not any(map(is_inexact, experiment.tensors))
    return takes_ids and origin.nan and bool(_HAS_A_DOMAIN.fullmatch(origin.operator or ""))


class _Tracer:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._names: dict[int, str | None] = {}
        self._origins: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()
        self.bad_weights: list[_Origin] = []

    def start(self, tensor: Tensor, name: str | None, *, may_be_mask: bool) -> None:
        self._names.setdefault(id(tensor), name)
        if not is_finite(tensor):
            mask, fqn = may_be_mask and _is_mask(tensor), (name or "").rpartition(".")[0]
            origin = _Origin(_has_nan(tensor), mask, fqn, tensor=name)
            self._set(tensor, origin)
            if not may_be_mask:
                self.bad_weights.append(origin)

    def origin(self, tensor: Tensor) -> _Origin | None:
        return next(filter(None, map(self._origins.get, storages_of(tensor))), None)

    def saw(self, ran: OperatorRan) -> None:
        name = operator_name(ran.operator)
        if _UNFILLED.fullmatch(name) or getattr(ran.operator, "is_view", False):
            return
        for tensor in tensors_among(ran.result):
            if is_finite(tensor):
                continue
            inputs = [t for t in tensors_among(*ran.args, *ran.kwargs.values()) if not is_finite(t)]
            self._start_gathered(inputs)
            # A plain attribute has no origin. If it is no mask, its first reader stands for it.
            masks = [_held(t) for t in inputs if t is not tensor and _is_mask(t)]
            # FSDP reads a gathered copy of a weight, which has none either.
            copied = self.bad_weights if any(t is not tensor for t in inputs) else []
            earlier = list(filter(None, map(self.origin, inputs))) or masks or copied
            cause = max(earlier, key=lambda origin: (origin.nan, not origin.mask), default=None)
            nan, masked = _has_nan(tensor), _is_mask(tensor)
            if cause is None or (cause.mask and not masked):
                mask = masked and bool(_FILLING.fullmatch(name))
                too_large = cause is None and not nan and not _HAS_A_POLE.fullmatch(name)
                overflow = too_large and tensor.dtype == float16
                fqn = ran.frame.fqn if ran.frame else ""
                cause = _Origin(nan, mask, fqn, name, ran.phase == "backward", overflow=overflow)
            self._set(tensor, cause._replace(nan=nan))

    def _start_gathered(self, inputs: list[Tensor]) -> None:
        """Under FSDP, forward reads a gathered copy of each weight."""
        sharded = stand_ins(self._tree)
        for tensor in inputs if sharded else ():
            if (own := sharded.get(id(tensor), sharded.get(id(view_base(tensor))))) is not None:
                self.start(tensor, self._names.get(id(own)), may_be_mask=not own.requires_grad)

    def _set(self, tensor: Tensor, origin: _Origin) -> None:
        self._origins.update(dict.fromkeys(storages_of(tensor), origin))


def _held(tensor: Tensor) -> _Origin:
    """The origin of a tensor that no operator made."""
    return _Origin(nan=_has_nan(tensor), mask=_is_mask(tensor))


def _has_nan(tensor: Tensor) -> bool:
    return bool(plain(tensor).isnan().any())


def _is_mask(tensor: Tensor) -> bool:
    values = plain(tensor)
    return not values.is_complex() and not (values.isnan() | values.isposinf()).any()
