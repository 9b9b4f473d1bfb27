"""What became of a loop's weights, and what its optimizers did. A model is named by its title."""

from typing import Literal

from msgspec import Struct

from modinspect.facts import CannotCheck, Place

NO_BACKWARD = "the script ran no backward pass"
# What a step found: gradients; gradients that were cleared; only zeros; none; nothing trainable.
Outcome = Literal["gradients", "cleared", "zeros", "none", "frozen"]


class Weight(Struct, frozen=True, kw_only=True, eq=False):
    """A tensor that a model or an optimizer holds, or that gets gradients."""

    model: str | None
    name: str  # in its model. Otherwise its variable, if it has one
    shape: tuple[int, ...] = ()
    is_parameter: bool = True
    trainable: bool
    passes: int = 0  # that gave it a gradient
    stepped: bool = False  # whether a step found a gradient on it
    nonzero: bool = False  # whether any gradient was
    faint: bool = False  # whether all were so small that an update may be lost in rounding
    moved: bool = False
    first_values: int | None = None  # their checksum
    apart: bool = False  # in a loss that its model holds, or in eval mode while the rest trains
    cut_off: bool = False  # it was computed with, and not for a target, and got no gradient
    reached_at: Place | None = None  # by the last backward pass
    stale: bool = False  # a step used a gradient that an earlier step had used, and more
    stale_at: Place | None = None  # the backward pass that added to it


class Network(Struct, frozen=True, kw_only=True, eq=False):
    title: str
    type: str
    variable: str | None = None
    weights: tuple[Weight, ...]
    has_backward: bool = True
    training: bool = True
    is_criterion: bool = False
    feeds: frozenset[str] = frozenset()  # the models that take its output, with its graph
    called_at: Place | None = None


class Optimizer(Struct, frozen=True, kw_only=True, eq=False):
    type: str
    variable: str = ""
    place: Place | None = None  # where it was built
    weights: tuple[Weight, ...]
    is_torchs: bool = True
    has_copies: bool = False  # it steps tensors that backward gives no gradient itself
    is_scheduled: bool = False
    rates: tuple[float, ...] = ()  # the highest of the first step, and of the last
    share_moved: float | None = None  # of sampled 16-bit values that had a gradient
    steps: int = 0
    outcomes: frozenset[Outcome] = frozenset()
    stepped_at: Place | None = None
    cleared_at: Place | None = None  # between backward and step
    lost_at: tuple[Place | None, ...] = ()  # for each step, the line that cleared earlier batches
    # The steps that came straight after another, with no backward pass between.
    repeats: tuple[tuple[Outcome, Place | None], ...] = ()
    awaited: bool = False  # it has not stepped, and nothing else moves its weights
    has_step_line: bool = False  # of an awaited one: whether the source calls its `step`
    next_step_line: Place | None = None  # and the call, if it follows the last backward pass


class StepFunction(Struct, frozen=True):
    """Such as `round`, with a gradient coming back to it from the loss, outside their model."""

    name: str
    place: Place | None
    weights: tuple[Weight, ...]  # all that went into it


class Training(Struct, frozen=True, kw_only=True):
    networks: tuple[Network, ...]  # those that train come first
    optimizers: tuple[Optimizer, ...]
    weights: tuple[Weight, ...]
    watched: bool = True  # False for an optimizer that was handed to `lint`
    tried: bool = True  # whether the script began a backward pass or took a step
    passes: int = 0
    steps: int = 0
    by_hand: int = 0  # updates that no optimizer made
    overflows: int = 0  # that a GradScaler found
    backward_at: Place | None = None
    zeroed_by: tuple[str, Place | None] | None = None  # the function that made all gradients zero
    step_functions: tuple[StepFunction, ...] = ()
    cut_short: bool = False

    @property
    def stepping(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if optimizer.steps]

    def require_updates(self) -> None:
        if not self.tried:
            raise CannotCheck(NO_BACKWARD)
        if not self.optimizers and not self.by_hand:
            raise CannotCheck("no optimizer and no update was seen")


class Retained(Struct, frozen=True):
    """The autograd graphs of several earlier steps in a row were alive."""

    model: str
    variable: str | None  # that holds them
    place: Place | None


class Alias(Struct, frozen=True):
    """A variable that holds a model's weights, and the line that always assigns it."""

    variable: str
    place: Place | None
    as_best: bool = False  # that line keeps the model of a record score, in a loop that trains on


class Replica(Struct, frozen=True, kw_only=True):
    """A model that trains on rank 0, against its replicas on the other ranks."""

    model: str
    comparable: bool  # False if the ranks start from other weights, and no DDP or FSDP joins them
    differing: tuple[str, ...]  # weights, after the last step
    wrapped: bool  # in DDP or FSDP
    bypassed: bool  # it was called at `called_at` without its DDP
    called_at: Place | None
    scaled_at: frozenset[Place | None]  # where each rank changes its gradients before a step
    same_batches: bool | None  # None if there was nothing to compare
    loader_at: Place | None
