from modinspect.facts.behaviour import Mixing
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("warning", yields_to=("unregistered-module",))
def batch_mixing(facts: Facts, mixing: Mixing | None) -> Faults:
    """In eval mode, a sample's output depends on the other samples, or on its place among them.

    The shapes fit and the model trains, badly. The usual causes are batch-first data in a layer
    that expects the sequence first, a `view` where a `permute` belongs, and a softmax or a mean
    over axis 0. A positional encoding along the batch axis gives each place its own output. The
    finding names the first call at fault.

    Pass `batch_first=True`, permute before reshaping, or correct the `dim`.

    Outputs with no batch axis, losses, and scores between pairs of samples are fine. `run` knows
    the batch axis from the labels. Otherwise it is the first input's first axis, or its second if
    that is shorter, at most 4 long, and has independent samples. Doubt about the axis gives a note,
    as does a model that samples. An output whose batch is folded away, as by `view(-1,
    vocabulary)`, is not checked.

    Example:

      - model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=0))
      + model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=1))
    """
    if mixing is None:
        return
    message = (
        "Changing one sample changes the output for another. "
        f"Samples first mix in {facts.call_name(mixing.fqn)}."
    )
    fix = "Check batch_first=True on attention and recurrent layers, view() where permute() is "
    fix += "meant, and dim=0."
    if mixing.by_place:
        message = (
            "A sample's output depends on its place in the batch. "
            f"Copies of one sample first differ in {facts.call_name(mixing.fqn)}."
        )
        fix = "Look for something that is indexed by x.size(0), such as a positional encoding."
    if mixing.samples:
        message += " The model samples, so that may be meant."
    elif not mixing.sure:
        message += " That is sound only if the batch is the second axis of the input."
    yield Fault(
        subjects=(mixing.fqn,),
        message=message,
        fix=fix,
        owner=mixing.fqn,
        severity=None if mixing.sure and not mixing.samples else "note",
    )
