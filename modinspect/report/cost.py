"""Operators, and what calls cost."""

from typing import Literal

from msgspec import Struct

Phase = Literal["forward", "backward"]
Part = Literal[
    "weights",
    "weight_copies",
    "optimizer_state",
    "gradients",
    "inputs",
    "activations",
    "cache",
    "temporaries",
]


class Operator(Struct, frozen=True, kw_only=True, gc=False):
    """One ATen operator that ran, with its tensors' shapes and the parameters it read."""

    name: str
    phase: Phase
    inputs: tuple[tuple[int | None, ...], ...]
    outputs: tuple[tuple[int | None, ...], ...]
    parameters: tuple[str, ...]
    before: int | None = None  # the id of the child call that it ran just ahead of, if any


class Flops(Struct, frozen=True, gc=False):
    """A multiply-add counts 2. `backward` is null where no backward pass ran."""

    forward: int
    backward: int | None


class Memory(Struct, frozen=True, gc=False):
    """Bytes of outputs, and bytes saved for backward (each storage once, parameters apart)."""

    output: int
    saved: int | None  # null where no backward pass was asked for


class Span(Struct, frozen=True, gc=False):
    """Seconds, from the start of the measured step."""

    start: float
    duration: float


class Timing(Struct, frozen=True):
    """With the calls inside. Autograd may leave a call and come back, hence several spans."""

    forward: Span
    backward: tuple[Span, ...]


class AtPeak(Struct, frozen=True, kw_only=True):
    """When a step holds the most memory, and what it then holds. `parts` add up to the peak."""

    phase: Literal["forward", "loss", "backward", "update"]
    fqn: str | None  # the call that is running; null outside every call
    parts: dict[Part, int]
    optimizer: str | None  # null for inference
    remarks: tuple[str, ...] = ()  # what was assumed, and what would differ on a GPU


class StepCost(Struct, frozen=True, kw_only=True):
    """The bytes of one training step, and the heavy operators that have no FLOP formula."""

    weights: int
    gradients: int
    adam_state: int
    activations: int | None
    uncounted: tuple[str, ...]
    peak: int | None = None
    at_peak: AtPeak | None = None
    fit: int | None = None  # the bytes that --fit allows
    largest_batch: int | None = None  # 0 if not even one sample fits
