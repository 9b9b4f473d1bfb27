"""Whether the source holds an evaluation that a short run may not get to."""

import ast
from collections.abc import Container, Iterator
from types import FrameType

from torch.utils.data import DataLoader

from modinspect.runtime.watching import stack
from modinspect.source import nodes_around


def evaluates_later(used: Container[object]) -> bool:
    """It names a loader that is not yet `used`, a function that is running, or eval mode."""
    frames = list(stack.user_frames())
    names = {frame.f_code.co_name for frame in frames} | {"eval", "no_grad", "inference_mode"}
    for name, value in stack.variables():
        if issubclass(type(value), DataLoader) and value not in used:
            names.add(name.replace("[", ".").rpartition(".")[2].strip("']"))
    later = (node for frame in frames for each in _later(frame) for node in ast.walk(each))
    return any(_word(node) in names for node in later)


def _later(frame: FrameType) -> Iterator[ast.stmt]:
    """What follows the frame's loops, and what is further on in them under a condition."""
    line = frame.f_lineno
    around = nodes_around(frame.f_code.co_filename, line)
    loop_ends = (node.end_lineno or 0 for node in around if isinstance(node, ast.For | ast.While))
    loop_end = max(loop_ends, default=line)
    for node in ast.walk(around[-1]):
        after = line if isinstance(node, ast.If) else loop_end
        if isinstance(node, ast.stmt) and node.lineno > after:
            yield node


def _word(node: ast.AST) -> str | None:
    match node:
        case ast.Name(word) | ast.Attribute(_, word) | ast.Constant(str(word)):
            return word
    return None
