"""An input described by its shape, before it has values."""

from msgspec import Struct

BATCH = 2  # BatchNorm refuses one in train mode
LENGTH = 16
SAMPLE_RATE = 16_000  # and so the length of a second of sound


class Spec(Struct, frozen=True):
    name: str | None  # an argument, or a part of one, such as `batch.image`
    shape: tuple[int, ...]
    dtype: str | None = None  # None: whatever the model takes
    stretch: tuple[int, ...] = ()  # in a guess, the axes of length or image size

    def __str__(self) -> str:
        text = "x".join(map(str, self.shape)) or "scalar"
        return (
            (f"{self.name}=" if self.name else "") + text + (f":{self.dtype}" if self.dtype else "")
        )


Specs = tuple[Spec, ...]
