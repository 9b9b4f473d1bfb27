"""What is done to gradients before a step, and to weights in it and after it."""

from typing import Literal

from msgspec import Struct

from modinspect.facts import Place

# What a clip found: gradients that no step has used, that one has, none at all, or no parameters.
Found = Literal["fresh", "used", "none", "empty"]


class Clip(Struct, frozen=True, kw_only=True):
    """One line that clips gradients, over all its calls."""

    place: Place | None
    limit: float
    found: frozenset[Found]
    applied: bool  # a step has taken its gradients, with no backward pass between
    others_applied: bool  # another line's clip of the same gradients was
    steps: int  # of the optimizers that hold its parameters
    scale: float | None  # the GradScaler's factor, if the gradients still had it


class Jump(Struct, frozen=True):
    """Weights that changed between a step and the next backward pass. All is of samples."""

    after_step: int
    place: Place | None  # the last line that wrote over them
    then: Literal["saved", "validated"] | None  # what the script did with them next
    share: float = 0.0  # of the values
    undone: float = 0.0  # how much of their way since the first step it took back, from 0 to 1
    cosine: float = 0.0  # between the jump and that way


class Moves(Struct, frozen=True, kw_only=True):
    # By the optimizer's number: each step's update over the weights' size.
    sizes: dict[int | None, tuple[float, ...]]
    jumps: tuple[Jump, ...]
    has_clients: bool  # one line has built several of the optimizers that step
