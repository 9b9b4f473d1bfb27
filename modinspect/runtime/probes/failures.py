"""The failures that are no fault of the model: it refuses a mode, or was given no targets."""

import ast
import re
import traceback
from dis import opname
from types import FrameType

from torch import jit

from modinspect.source import nodes_around, text_at

_ABOUT_MODES = re.compile(r"\btrain(ing)?\b|\binference\b|\beval\b", re.IGNORECASE)
_TARGETS = re.compile(r"target|label|ground.?truth|annotation|(\b|_)(gt|y)(\b|_)", re.IGNORECASE)


def refuses_the_mode(error: BaseException) -> bool:
    """Whether the model's own code raised it, because of the mode and not of the data."""
    if isinstance(error, jit.Error):  # a `raise` in TorchScript
        return True
    frame, line = _raised_at(error)
    test = _test_before_raise(frame, line)
    if test is None:
        return False
    about_data = re.search(r"\.(shape|size|n?dim|any|all|max|min|item)\b|\blen\(", test)
    about_mode = _ABOUT_MODES.search(f"{frame.f_code.co_name} {test} {error}") or isinstance(
        error, NotImplementedError
    )
    return bool(about_mode) and not about_data


def lacks_targets(error: BaseException) -> bool:
    """Whether it comes from using, or from checking for, targets that were not passed."""
    frame, line = _raised_at(error)
    test = _test_before_raise(frame, line)
    said = str(error).strip().rpartition("\n")[2] if isinstance(error, jit.Error) else str(error)
    if isinstance(error, KeyError | jit.Error) or (test is not None and " None" in test):
        return bool(_TARGETS.search(f"{said} {test}"))
    if "None" not in said and test is None:
        return False
    # Some line on the way there must use an argument that is None and is named as targets are.
    return any(
        _TARGETS.search(name) and value is None and re.search(rf"\b{name}\b", f"{text} {said}")
        for each, text in _lines(error)
        for name, value in each.f_locals.items()
    )


def _lines(error: BaseException) -> list[tuple[FrameType, str]]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    places = traceback.extract_tb(error.__traceback__)
    return [
        (frame, text_at(at.filename, at.lineno or 1, at.end_lineno))
        for frame, at in zip(frames, places, strict=True)
    ]


def _raised_at(error: BaseException) -> tuple[FrameType, int]:
    """`torch._assert` raises for its caller, and our own modes may come between the two."""
    frames = list(traceback.walk_tb(error.__traceback__))
    return next((each for each in reversed(frames) if not _passes_on(each[0])), frames[-1])


def _passes_on(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name == "_assert" or module.startswith(
        ("modinspect.", "torch.overrides")
    )


def _test_before_raise(frame: FrameType, line: int) -> str | None:
    """The condition under which this line raises on purpose. None if it does no such thing."""
    if frame.f_globals.get("__name__", "").startswith("torch."):
        return None
    around = nodes_around(frame.f_code.co_filename, line)
    if not any(isinstance(node, ast.stmt) for node in around):  # only the instruction can tell
        raises = opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
        return " ".join(frame.f_code.co_names) if raises else None
    test = ""
    for node in reversed(around):
        match node:
            case ast.If():
                test = ast.unparse(node.test)
            case ast.Raise():
                return test
            case ast.Assert():
                return ast.unparse(node.test)
            case ast.Expr(ast.Call(ast.Attribute(attr="_assert"), [condition, *_])):
                return test if isinstance(condition, ast.Constant) else ast.unparse(condition)
    return None
