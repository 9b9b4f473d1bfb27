"""How far `run` takes a script."""

from typing import NamedTuple, Self

STEPS = 4


class Length(NamedTuple):
    steps: int  # in all, or in each epoch of a rehearsal
    epochs: int | None  # None leaves the number to the rehearsal
    rehearses: bool
    is_repeat: bool = False  # of a rehearsal that failed, perhaps for want of batches

    @classmethod
    def of(cls, steps: int | None = None, epochs: int | None = None) -> Self:
        """From the options as they were typed. `--steps` alone cuts no loader."""
        return cls(steps or STEPS, epochs, rehearses=steps is None or epochs is not None)
