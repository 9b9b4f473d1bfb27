from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule


@rule("warning", needs="mixing", yields_to=("unregistered-module",))
def batch_mixing(facts: Facts) -> Iterator[Fault]:
    """In eval mode, one sample of a batch changes the output for another.

    The shapes fit and the model trains, badly. The usual causes are batch-first data in a layer
    that expects the sequence first, a `view` where a `permute` belongs, and a softmax or a mean
    over axis 0. The finding names the first call in which samples mix.

    Pass `batch_first=True`, permute before reshaping, or correct the `dim`.

    BatchNorm in train mode is fine, as are outputs with no batch axis, outputs named as a loss, and
    scores between pairs of samples. The batch is the first axis of the first input. It is taken to
    be the second where samples are independent along that, and it is the shorter and at most 4
    long. Where either could be meant, the finding is a note. An output whose batch is folded into
    another axis, as in `view(-1, vocabulary)`, is not checked.

    Wrong:

        model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=0))

    Right:

        model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=1))
    """
    if (mixing := facts.seen.mixing) is None:
        return
    message = (
        "Changing one sample changes the output for another. "
        f"Samples first mix in {facts.call_name(mixing.fqn)}."
    )
    if not mixing.sure:
        message += " That is sound only if the batch is the second axis of the input."
    yield Fault(
        subjects=(mixing.fqn,),
        message=message,
        fix="Check batch_first=True on attention and recurrent layers, view() where permute() is "
        "meant, and dim=0.",
        owner=mixing.fqn,
        severity=None if mixing.sure else "note",
    )
