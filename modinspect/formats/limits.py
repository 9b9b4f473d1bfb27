"""What the readers refuse, so that no file can make them hang or fill the memory."""

from modinspect.errors import InspectError

MB = 1_000_000

MAX_TENSORS = 1_000_000
MAX_HEADER_BYTES = 100 * MB  # a safetensors header, an index, a zip directory
MAX_INFLATED_BYTES = 100 * MB  # compressed metadata; compressed tensors are streamed
MAX_INFLATION = 50  # of a record of metadata over 1 MB
MAX_NESTING = 200
MAX_NAME_LENGTH = 4096
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 1 << 48
MAX_REPEATS = 250_000  # names that exist only because a container is reached a second time

# A pickle may take this many steps and make this many objects, and more for each tensor in it.
PICKLE_STEPS, STEPS_PER_TENSOR = 5_000_000, 200
PICKLE_OBJECTS, OBJECTS_PER_TENSOR = 2_000_000, 60


class BadFile(InspectError):
    """What is wrong with a file, as the rest of a sentence that begins with the file's name."""


def damaged(cause: str) -> BadFile:
    return BadFile(f"is damaged: {cause}.")


def truncated(cause: str) -> BadFile:
    return BadFile(f"is truncated: {cause}. Copy or download it again.")


def too_large(what: str, limit: int) -> BadFile:
    return BadFile(f"is over a limit that real models stay far below: {limit:,} {what}.")
