"""What building and running a model showed, for the rules to judge."""

from typing import Literal

from msgspec import Struct

from modinspect.report.behaviour import Behaviour, BehaviourQuestion

# Each is the field of Observations, or of its `behaviour`, that holds the answer.
Question = Literal[
    "cycles", "held", "read", "gradients", "non_finite", "draws", "mixing", BehaviourQuestion
]
Cause = Literal[
    "discarded",
    "spare-output",
    "detach",
    "no_grad",
    "library",
    "checkpoint",
    "number",
    "decision",
    "not-in-loss",
    "side-loss",
    "ignored",
    "other",
]


class CannotCheck(Exception):
    """A probe or a rule cannot do its work on this target. The message is the reason.

    With `asked`, the user asked for this check by name, so lint must not pass without it.
    """

    def __init__(self, reason: object = "", *, asked: bool = False) -> None:
        super().__init__(reason)
        self.asked = asked


class Stray(Struct, frozen=True, kw_only=True):
    """A module or tensor that the model has or uses, and does not register.

    `owner` is the fqn that holds it or, if it is held `nowhere`, the call that used it. A
    `computed` parameter is the result of an operation on a Parameter; a `plain` one requires grad
    and is no Parameter. A tensor may only serve as an `index`, or be a `cache` that forward fills.
    """

    name: str
    owner: str
    kind: Literal["module", "parameter", "tensor"]
    how: Literal["held", "computed", "plain", "nowhere", "late", "index", "cache"] = "held"
    frozen: bool = False  # a module with parameters, none of them trainable

    @property
    def made_in_forward(self) -> bool:
        return self.how in ("nowhere", "late")


class Cut(Struct, frozen=True, kw_only=True):
    """Why parameters that forward reads get no gradient, and the call in which it is lost."""

    cause: Cause
    fqn: str
    operator: str
    names: tuple[str, ...]
    place: tuple[str, int] | None = None  # the user's file and line, where it is known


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


class NonFinite(Struct, frozen=True, kw_only=True):
    """Where a NaN or an infinity began: in an operator of a call, or else in a `tensor`."""

    value: Literal["NaN", "infinity"]
    gradient: str | None  # the parameter whose gradient it reached; None for the output
    mode: str | None
    fqn: str = ""
    operator: str | None = None
    backward: bool = False
    tensor: str | None = None  # None, with no operator either, for an input
    any_input: bool = False  # no other values in the inputs would have avoided it
    overflow: bool = False  # finite operands gave a result too large for float16


class Draw(Struct, frozen=True, kw_only=True):
    """Randomness that reaches the output in eval mode. Python's own has no operator."""

    fqn: str
    operator: str | None
    sure: bool  # False in a saved graph that may be in train mode
    drops: bool = True  # dropout or its kin, and not a sample
    meant: bool = False  # a library's own code asks for it in every mode


class Mixing(Struct, frozen=True, kw_only=True):
    """The first call in which one sample changed another, or in which its place mattered."""

    fqn: str
    sure: bool  # False where the batch may as well be the second axis, which would be sound
    by_place: bool = False
    samples: bool = False  # the model samples, and may draw for one sample from another


class Observations(Struct, frozen=True, kw_only=True):
    unanswered: dict[Question, str] = {}  # with the reason
    cycles: tuple[tuple[str, str], ...] = ()  # a name, and the ancestor that it leads back to
    held: tuple[Stray, ...] = ()  # found in attributes
    read: tuple[Stray, ...] = ()  # found by running
    gradients: Gradients = Gradients()
    non_finite: NonFinite | None = None
    draws: tuple[Draw, ...] = ()
    mixing: Mixing | None = None
    behaviour: Behaviour = Behaviour()

    own_code: frozenset[str] = frozenset()  # the fqns whose classes are not a library's
    guessed: bool = False
    synthetic: bool = False  # the values of the inputs are random
    left_out: tuple[str, ...] = ()  # optional tensors and switches that a guess did not fill
    loss_left_out: bool = False  # forward takes targets, and the guess had none
    ddp_told: bool = False  # the model is in a DDP with find_unused_parameters
    without_ddp: bool = False  # a watched script, which has no DDP
    fixed_mode: bool = False
    saved_in_eval: bool = False  # so what only training does is not in the graph
    scripted: bool = False
