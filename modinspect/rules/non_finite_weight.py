from collections.abc import Iterator
from math import prod

from modinspect.names import parent
from modinspect.progress import progress
from modinspect.report.inventory import Entry
from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule
from modinspect.rules.tensors import is_parameter, with_values
from modinspect.text import some


@rule("error")
def non_finite_weight(facts: Facts) -> Iterator[Fault]:
    """A NaN in any tensor, or an infinity in a parameter.

    Training diverged before this was saved, a cast to float16 overflowed, or a `torch.empty` was
    never filled. The finding gives the count for each tensor.

    Go back to an earlier checkpoint, cast to bfloat16, or initialise the tensor.

    Infinite masks and the bounds of quantization observers are fine. In a state dict, a tensor
    whose name ends in `weight` or `bias` counts as a parameter. The other models of a checkpoint,
    such as an EMA, are read too, up to eight of them.
    """
    entries = [entry for entry in (*with_values(facts), *facts.rivals) if _may_be_non_finite(entry)]
    counts = {}
    with progress("Reading values", sum(prod(e.shape or ()) for e in entries)) as advance:
        for entry in entries:
            if text := _count(entry):
                counts[entry.name] = text
            advance(prod(entry.shape or ()))
    if counts:
        yield Fault(
            subjects=tuple(counts),
            message=some([f"{name} has {text}" for name, text in counts.items()]) + ".",
            fix="Go back to a checkpoint from before the divergence or the cast, or initialise it.",
            owner=parent(next(iter(counts))),
        )


def _may_be_non_finite(entry: Entry) -> bool:
    return "float" in str(entry.dtype) or "complex" in str(entry.dtype)


def _count(entry: Entry) -> str:
    import numpy as np

    assert entry.read is not None
    nans = infinities = 0
    for chunk in entry.read():
        if bad := chunk.size - np.count_nonzero(np.isfinite(chunk)):
            missing = int(np.count_nonzero(np.isnan(chunk)))
            nans, infinities = nans + missing, infinities + int(bad) - missing
    mask = "mask" in entry.name.rpartition(".")[2] and not entry.trainable
    found = {"NaN": nans, "infinite": infinities if is_parameter(entry) and not mask else 0}
    text = " and ".join(f"{count:,} {what}" for what, count in found.items() if count)
    return text and f"{text} of {prod(entry.shape or ()):,} values"
