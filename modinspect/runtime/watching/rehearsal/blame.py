"""Whether a script's error comes from the cut of its loaders, and how to find out."""

import dis
import re
import traceback
from collections import Counter
from statistics import StatisticsError

from modinspect.runtime.watching import stack
from modinspect.runtime.watching.rehearsal.director import Cut
from modinspect.runtime.watching.rehearsal.passes import Passes
from modinspect.settings.length import STEPS
from modinspect.source import text_at

_TOO_FEW = re.compile(r"\bempty\b|one class|at least one|zero-size|not enough", re.IGNORECASE)


def steps_to_settle(cuts: list[Cut], passes: Passes) -> int | None:
    """The `--steps` that take the script, with no cut, beyond where it has got."""
    if passes.epoch and not passes.steps_in_epoch:
        return None
    whole_epochs = passes.epoch * (passes.steps_in_epoch or 0)
    whole_passes = passes.steps.taken + sum(cut.lost_steps for cut in cuts)
    return max(STEPS, whole_epochs + 1, whole_passes + 1)


def is_due_to(cuts: list[Cut], error: BaseException) -> bool:
    """Whether two sizes clash that are a cut pass's and a whole one's, and nothing else does."""
    if not isinstance(error, ValueError | RuntimeError):
        return False  # an index may be past the whole pass too
    # A size that both sides have is said twice, and 0 and 1 name dimensions.
    clashing = {number for number, times in _numbers(error).items() if number > 1 and times == 1}
    for cut in cuts:
        # With `drop_last`, or a sampler of a part, a whole pass would not give all samples either.
        left_over = cut.all_batches * cut.samples // max(cut.batches, 1) - cut.all_samples
        gives_all = 0 <= left_over * cut.batches < cut.samples
        if gives_all and clashing == {cut.samples, cut.all_samples}:
            return True
    return False


def may_be_due_to(cuts: list[Cut], error: BaseException, *, has_saved: bool) -> bool:
    """Whether it is what code raises when it has had fewer batches than it counted on."""
    frames = list(traceback.walk_tb(error.__traceback__))
    names = {frame.f_code.co_name for frame, _ in frames}
    if names & {"_call_impl", "backward", "_next_data"}:
        return False  # a batch has failed, which it would have done in any case
    frame, line = frames[-1]
    source = text_at(frame.f_code.co_filename, line)
    message, numbers = str(error), _numbers(error).keys()
    mentioned = [cut for cut in cuts if numbers & {cut.all_batches, cut.all_samples} - {0}]
    if any(numbers & {cut.batches, cut.samples} for cut in mentioned):
        return True
    match error:
        case ZeroDivisionError():
            return not re.search(r"[/%]\s*0\b", source)
        case NameError():  # of a variable that a later batch would have set
            stored = (each for each in dis.get_instructions(frame.f_code) if "STORE" in each.opname)
            return any(f"'{each.argval}'" in message for each in stored)
        case AssertionError():  # on a count, or on a score
            return bool(re.search(r"\blen\(|\.shape|\.size|count|total|[<>]=? *\d*\.\d", source))
        case FileNotFoundError():  # a checkpoint that a later step would have saved
            return "load" in names and not has_saved and bool(stack.matching_lines(r"save\w*\("))
        case TypeError():  # the best weights, which a better score would have kept
            return "load_state_dict" in names and "NoneType" in message
        case KeyError():  # of a sample or a class, and not of a name in the code
            return bool(error.args) and error.args[0] not in frame.f_code.co_consts
        case IndexError() | StatisticsError():
            return True
        case ValueError() | RuntimeError():
            return bool(_TOO_FEW.search(message) or mentioned)
    return False


def _numbers(error: BaseException) -> Counter[int]:
    return Counter(map(int, re.findall(r"\b\d{1,12}\b", str(error))))
