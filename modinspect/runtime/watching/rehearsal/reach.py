"""How far a script got, and what would take it further."""

from typing import Literal, NamedTuple, get_args

from modinspect.report.loop import Stage
from modinspect.runtime.model import source
from modinspect.runtime.watching.rehearsal.passes import Passes
from modinspect.text import plural

# The script came to its own end, was stopped, failed, or failed for want of batches.
Ending = Literal["own", "enough", "error", "cut"]


class Reach(NamedTuple):
    epochs: int
    not_reached: dict[Stage, str]  # and what would reach each


def reach_of(passes: Passes, ending: Ending) -> Reach:
    seen = {*passes.seen}
    seen |= {"training"} if passes.steps.taken else set()
    seen |= {"next-epoch"} if passes.epoch > 1 else set()
    missed = (stage for stage in get_args(Stage) if stage not in seen)
    return Reach(passes.epoch, {stage: _way_to(stage, passes, ending) for stage in missed})


def _way_to(stage: Stage, passes: Passes, ending: Ending) -> str:
    has_ended = ending == "own"
    cadence, is_rehearsal = passes.cadence, passes.director is not None and passes.could_cut
    every = cadence.every.get(stage) if cadence else None
    length = passes.steps_in_epoch
    if ending == "error":
        return "the script did not get that far"
    if ending == "cut":
        return f"--steps {length + 1} for a whole epoch" if length else "--steps cuts no loader"
    if stage == "training":
        return "no weight was updated"
    if source.script_file is None:
        return "the block ended without one" if has_ended else "a higher `steps` goes further"
    if every and every.unit == "step" and passes.steps.taken <= every.number:
        return f"it comes every {plural(every.number, 'step')}: --steps {every.number + 1}"
    if has_ended:
        return "the script ended without one"
    if every and every.unit == "epoch" and passes.could_cut and passes.epoch <= every.number:
        return f"it comes after {plural(every.number, 'epoch')}: --epochs {every.number + 1}"
    if is_rehearsal and cadence and cadence.is_outermost and (cadence.epochs or 0) > passes.epoch:
        return f"--epochs {cadence.epochs} goes to the script's end"
    if is_rehearsal:
        return "a higher --epochs goes further"
    if passes.could_cut:
        whole = f", or --steps {length + 1} for a whole epoch" if length else ""
        return f"--epochs 2 for short epochs{whole}"
    if length and length >= passes.steps.taken:
        return f"the loader cannot be cut short: --steps {length + 1} for a whole epoch"
    return "a higher --steps goes further"
