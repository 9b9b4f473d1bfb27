"""The events that only a training loop has."""

from typing import Any

from msgspec import Struct
from torch.optim import Optimizer

from modinspect.facts.training import Outcome
from modinspect.runtime.watching.backward import Pass
from modinspect.runtime.watching.optimizers import Tracked
from modinspect.runtime.watching.parameters import Entry
from modinspect.runtime.watching.uses import Use


class ModelCalled(Struct):
    """The script calls a model or a part of one, from outside every model. `use` has the mode."""

    use: Use
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ModelReturned(Struct):
    use: Use
    output: Any


class AfterBackward(Struct):
    backward: Pass
    uses: list[Use]  # that it went through, with those that a checkpoint ran again
    reached: list[Entry]  # the tensors that it gave a gradient


class BeforeUpdate(Struct):
    """The gradients are as the step reads them. With a closure, that is only after the step."""

    optimizer: Optimizer
    tracked: Tracked
    outcome: Outcome
    has_closure: bool


class AfterUpdate(Struct):
    optimizer: Optimizer
    tracked: Tracked


class UpdatedByHand(Struct):
    """Weights with gradients have moved without an optimizer. It shows at the next backward."""
