"""Which parameters get a gradient, and why the others get none."""

from typing import Literal

from msgspec import Struct

from modinspect.facts import Place

Cause = Literal[
    "discarded", "spare-output", "detach", "no_grad", "sample", "library", "checkpoint", "number",
    "decision", "not-in-loss", "side-loss", "other",
]  # fmt: skip


class Cut(Struct, frozen=True, kw_only=True):
    """Why parameters that forward reads get no gradient, and the call in which it is lost."""

    cause: Cause
    fqn: str | None  # None outside the model, in a watched script
    operator: str
    names: tuple[str, ...]
    place: Place | None = None  # the user's file and line, where it is known
    makes_target: bool = False  # cut on purpose, and the student is not given the result


class CutOffLoss(Struct, frozen=True, kw_only=True):
    """A returned loss that gives no gradient to the parameters that it was computed from."""

    cut: Cut
    sure: bool  # False where the number may as well be a metric


class Idle(Struct, frozen=True):
    """Why a `part` of the model, which got no gradient, may be meant to get none.

    An `argument` may switch it on; another `method` uses it; a `returned` object holds it; it is a
    `copy` of another part, a `teacher` or a `separate` network; it is `written` to by forward; or
    it is behind a `switch` that changes, such as a count of steps.
    """

    reason: Literal[
        "argument", "method", "returned", "copy", "teacher", "separate", "written", "switch"
    ]
    part: str
    method: str = ""


class Gradients(Struct, frozen=True, kw_only=True):
    """What became of the trainable parameters in training steps, each under its first name."""

    unread: tuple[str, ...] = ()
    cuts: tuple[Cut, ...] = ()
    cut_off_loss: CutOffLoss | None = None
    idle: dict[str, Idle] = {}  # for those among the unread and the cut that have an excuse
    sometimes: tuple[str, ...] = ()  # a gradient in some steps only
    twice: tuple[str, ...] = ()  # several gradients in one backward pass
    deciding: frozenset[str] = frozenset()  # calls whose own control flow depends on values
    branching: frozenset[str] = frozenset()  # calls that test a tensor's values, or select by them


class ZeroGradient(Struct, frozen=True, kw_only=True):
    """Parameters whose gradient stays exactly zero, and the call in which it dies."""

    cause: Literal["step-function", "one-element", "dead-relu", "zero-weights"]
    fqn: str
    operator: str
    names: tuple[str, ...]
    sure: bool = True  # False where stored weights met made-up inputs
