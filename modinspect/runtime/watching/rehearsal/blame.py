"""Whether a script's error comes from the cut of its loaders, and how to find out."""

import dis
import re
import traceback
from collections import Counter

from modinspect.runtime.watching.rehearsal.director import Cut
from modinspect.runtime.watching.rehearsal.passes import Passes
from modinspect.settings.length import STEPS

# A model, its gradients, a data set, and the saving of Lightning and the Trainer.
_ALIKE_WHEN_CUT = ("_call_impl", "backward", "_next_data", "save_checkpoint", "_save_checkpoint")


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
    numbers = Counter(map(int, re.findall(r"\b\d{1,12}\b", str(error))))
    clashing = {number for number, times in numbers.items() if number > 1 and times == 1}
    for cut in cuts:
        # With `drop_last`, or a sampler of a part, a whole pass would not give all samples either.
        left_over = cut.all_batches * cut.samples // max(cut.batches, 1) - cut.all_samples
        gives_all = 0 <= left_over * cut.batches < cut.samples
        if gives_all and clashing == {cut.samples, cut.all_samples}:
            return True
    return False


def may_be_due_to(error: BaseException) -> bool:
    """Whether it is worth asking. A failed batch or a misspelt name would fail in any case."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(code.co_name in _ALIKE_WHEN_CUT for code in codes):
        return False
    if isinstance(error, NameError):  # of a variable that a later batch would have set
        stored = (each for each in dis.get_instructions(codes[-1]) if "STORE" in each.opname)
        return any(f"'{each.argval}'" in str(error) for each in stored)
    if isinstance(error, AttributeError):  # of the best model, which a better score would have kept
        return "NoneType" in str(error)
    return not isinstance(error, ImportError | SyntaxError)
