"""What a model's values showed, for the rules in rules/behaviour to judge."""

from typing import Literal

from msgspec import Struct

# Each is the field of Behaviour that holds the answer.
BehaviourQuestion = Literal[
    "loss_inputs",
    "broadcasts",
    "zero_gradients",
    "future",
    "padding",
    "unfilled",
    "rounded",
    "moving_norms",
    "scale",
]


class LossSite(Struct, frozen=True, kw_only=True):
    """Where a function was called on the way to a loss, and whose prediction it was given."""

    function: str
    fqn: str | None  # the call that was running; None outside every module
    place: tuple[str, int] | None  # the innermost line of the user's own code
    producer: str | None  # the call that made the prediction
    producer_id: int | None  # id() of that call's module, which tells one model from another


class LossInput(Struct, frozen=True, kw_only=True):
    """A loss that was given another kind of prediction than it takes."""

    site: LossSite
    given: Literal["softmax", "sigmoid", "logits"]
    takes: Literal["logits", "log-probabilities"]


class Broadcast(Struct, frozen=True, kw_only=True):
    """Two tensors that should go element by element, of which every pair was taken."""

    site: LossSite
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    result: tuple[int, ...]


class ZeroGradient(Struct, frozen=True, kw_only=True):
    """Parameters whose gradient stays exactly zero, and the call in which it dies."""

    cause: Literal["step-function", "one-element", "dead-relu", "zero-weights"]
    fqn: str
    operator: str
    names: tuple[str, ...]
    sure: bool = True  # False where stored weights met made-up inputs


class Leak(Struct, frozen=True, kw_only=True):
    """The first call in which a changed position reached one that it must not reach."""

    fqn: str
    through: Literal["routing", "convolution"] | None = None
    mask: str | None = None  # the argument, for padding
    mask_ignored: bool = False
    sure: bool = True  # False where the argument may not be a padding mask


class LeakTest(Struct, frozen=True):
    """A leak was looked for."""

    leak: Leak | None = None


class Rounded(Struct, frozen=True, kw_only=True):
    """Whole numbers up to `largest`, in a float type that cannot tell them apart."""

    name: str  # the call that cast them, or the buffer that holds them
    in_buffer: bool
    dtype: str
    largest: int
    exact_up_to: int


class ScaleChange(Struct, frozen=True, kw_only=True):
    of: Literal["activations", "gradients"]
    factor: float  # from one end of the model to the other, in the direction that they flow
    fqn: str  # where it starts


class Behaviour(Struct, frozen=True, kw_only=True):
    loss_inputs: tuple[LossInput, ...] = ()
    broadcasts: tuple[Broadcast, ...] = ()
    zero_gradients: tuple[ZeroGradient, ...] = ()
    future: LeakTest | None = None  # None where nothing says that the model is causal
    padding: LeakTest | None = None  # None without a padding mask
    unfilled: tuple[str, ...] | None = None  # None where the model was not seen being built
    rounded: tuple[Rounded, ...] = ()
    moving_norms: tuple[str, ...] = ()
    scale: ScaleChange | None = None
