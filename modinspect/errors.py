"""The errors that a user is meant to read."""

import re

CLEAN, FINDINGS, FAILED = 0, 1, 2  # the exit codes


class InspectError(Exception):
    """The job could not be done. The message names the cause and the next step."""


class Refused(InspectError):
    """Loading would run a file's own Python, and the user has not said to trust it."""


class OwnFault(InspectError):
    """One of our observers failed. That says nothing about the model."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(
            f"modinspect failed while it watched the model, which is not at fault: "
            f"{describe(cause)}\nPlease report this, with the traceback that --verbose gives."
        )


def causes(error: BaseException | None) -> list[BaseException]:
    """The error, and then each one that it was raised from or while handling."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ or error.__context__
    return list(chain.values())


def describe(error: BaseException) -> str:
    """An exception in a few lines, without a traceback."""
    if isinstance(error, InspectError):
        return str(error)
    lines = [line.rstrip() for line in str(error).splitlines() if line.strip()]
    if lines and "in the TorchScript interpreter" in lines[0]:
        # TorchScript puts its own traceback first and the cause last.
        starts = (n for n, line in enumerate(lines) if re.match(r"[\w.]*(Error|Exception):", line))
        cause = lines[max(starts, default=-1) :][:4]
        return "\n".join(cause).removeprefix("builtins.")
    name = type(error).__name__
    return f"{name}: " + "\n".join(line[:400] for line in lines[:4]) if lines else name
