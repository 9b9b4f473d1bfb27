"""How long the whole run would be, from its trainer or from the loops in its source."""

import ast
import re
from collections.abc import Iterator
from math import ceil, inf, prod
from types import FrameType
from typing import Any, NamedTuple

from modinspect.runtime.watching import stack
from modinspect.runtime.watching.rehearsal.cadence import length_of, running, value_of
from modinspect.runtime.watching.rehearsal.passes import Passes

_Loop = ast.For | ast.While
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_NOT_ONE_PASS = re.compile(r"\b(islice|zip|range|cycle|chain|repeat)\(")
_ENDLESS = 10**9
_MOST_PATIENCE = 100  # a loop that is left at a larger count is left at a number of steps


class RunLength(NamedTuple):
    """From the optimizer's step that is running. What is not known is None."""

    steps_in_epoch: int | None = None
    epochs: int | None = None
    total_steps: int | None = None
    may_stop_early: bool = False


def running_loops() -> list[tuple[FrameType, _Loop]]:
    return running(_Loop)


def is_timed(node: ast.AST) -> bool:
    """Whether it is an `if` that counts or compares, and so may hold at some times only."""
    signs = ast.Mod | ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.In | ast.Eq | ast.NotEq | ast.Call
    parts = list(ast.walk(node.test)) if isinstance(node, ast.If) else []
    is_setting = any(isinstance(part, ast.Constant) and type(part.value) is str for part in parts)
    return any(isinstance(p, ast.Mod if is_setting else signs) for p in parts)


def lightning_trainer() -> Any:
    return _running_object(*_LIGHTNING)


def run_length(passes: Passes, outside: set[ast.AST], batches_per_step: int) -> RunLength:
    """Call in a step. The loops that are `outside` repeat the whole run, as one over folds does."""
    if trainer := lightning_trainer():
        return _of_lightning(trainer)
    if trainer := _running_object("transformers.trainer"):
        state = trainer.state
        total, epochs = state.max_steps - state.global_step, state.num_train_epochs
        in_epoch = _steps_in_loader(passes, trainer.args.gradient_accumulation_steps)
        return RunLength(in_epoch, epochs if epochs < _ENDLESS else None, total)
    loops = [(frame, loop) for frame, loop in running_loops() if loop not in outside]
    loops = [(frame, loop) for frame, loop in loops if not _is_over_phases(frame, loop)]
    if not loops:
        return RunLength()
    in_epoch = _steps_in_loop(*loops[0], passes, batches_per_step)
    counts = [_rounds(*each) for each in loops[1:]]
    if in_epoch is None or len(counts) > 1 or None in counts:
        return RunLength(in_epoch)
    epochs = prod(filter(None, counts))
    total, may_stop_early = in_epoch * epochs, False
    for frame, loop in loops:
        for bound in _exits(frame, loop):
            if bound is not None and total - in_epoch < bound <= total and bound > in_epoch:
                total = bound
            elif bound is not None and (loop is loops[0][1] or bound > _MOST_PATIENCE):
                return RunLength(in_epoch if loop is not loops[0][1] else None)
            else:
                may_stop_early = True
    if not (counts or passes.epoch):
        return RunLength(None, None, total, may_stop_early)
    return RunLength(in_epoch, epochs, total, may_stop_early)


def _running_object(*modules: str) -> Any:
    found = (o for o in stack.selves() if any(b.__module__ in modules for b in type(o).__mro__))
    return next(found, None)


def _of_lightning(trainer: Any) -> RunLength:
    batches, most_epochs = trainer.num_training_batches, trainer.max_epochs or -1
    in_epoch = ceil(batches / trainer.accumulate_grad_batches) if batches != inf else None
    epochs = most_epochs - trainer.current_epoch if most_epochs > 0 else None
    totals = [in_epoch * epochs] if in_epoch and epochs else []
    totals += [trainer.max_steps - trainer.global_step] if trainer.max_steps > 0 else []
    total = min(totals, default=None)
    # Without a limit it takes 1,000 epochs, which nobody waits for.
    stoppers = (type(each).__name__ in ("EarlyStopping", "Timer") for each in trainer.callbacks)
    epochs = ceil(total / in_epoch) if total and in_epoch else epochs
    return RunLength(in_epoch, epochs, total, any(stoppers) or most_epochs == 1000)


def _is_over_phases(frame: FrameType, loop: _Loop) -> bool:
    """As in `for phase in ("train", "val")`, of which one trains."""
    items = getattr(getattr(loop, "iter", None), "elts", [])
    names = [value_of(frame, item) for item in items]
    return sum(type(name) is str and "train" in name.lower() for name in names) == 1


def _rounds(frame: FrameType, loop: _Loop) -> int | None:
    """Also of `while count < limit`, if each round adds one to the count."""
    test = getattr(loop, "test", None)
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE)):
        return length_of(frame, loop)
    count, limit = value_of(frame, test.left), value_of(frame, test.comparators[0])
    adding = [s for s in loop.body if ast.unparse(s) == f"{ast.unparse(test.left)} += 1"]
    if len(adding) != 1 or type(count) is not int or type(limit) is not int:
        return None
    return limit - count + isinstance(test.ops[0], ast.LtE) + (adding[0].lineno < frame.f_lineno)


def _steps_in_loader(passes: Passes, batches_per_step: int) -> int | None:
    length = next((each.length for each in passes.open if each.role == "training"), None)
    return ceil(length / batches_per_step) if length else None


def _steps_in_loop(frame: FrameType, loop: _Loop, passes: Passes, per_step: int) -> int | None:
    """`per_step` backward passes made this step, in as many rounds or in an inner loop."""
    header = loop.iter if isinstance(loop, ast.For) else loop.test
    line = frame.f_code, header.lineno
    for each in passes.open:
        is_its_loop = each.role == "training" and each.loop in (line, (frame.f_code, loop.lineno))
        if is_its_loop and each.length and not _NOT_ONE_PASS.search(ast.unparse(header)):
            return ceil(each.length / max(1, each.batches - each.ahead))
    rounds = _rounds(frame, loop)
    is_seldom = any(is_timed(node) for _, node in running(ast.If) if node in ast.walk(loop))
    return rounds and ceil(rounds / (per_step if is_seldom else 1))


def _exits(frame: FrameType, loop: _Loop) -> Iterator[int | None]:
    """For each `if` that leaves the loop, the largest count that it compares, if it has one."""
    pending: list[ast.AST] = list(loop.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and any(map(_leaves, node.body)):
            tests = [test for test in ast.walk(node.test) if isinstance(test, ast.Compare)]
            sides = [value_of(frame, side) for t in tests for side in (t.left, *t.comparators)]
            if tests or value_of(frame, node.test) is not False:
                yield max((side for side in sides if type(side) is int and side > 0), default=None)
        if not isinstance(node, _Loop | ast.FunctionDef):
            pending += ast.iter_child_nodes(node)


def _leaves(statement: ast.stmt) -> bool:
    is_call = isinstance(statement, ast.Expr) and re.match(r"[\w.]*exit\(", ast.unparse(statement))
    return bool(is_call) or isinstance(statement, ast.Break | ast.Return)
