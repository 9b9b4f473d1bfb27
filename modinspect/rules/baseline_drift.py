from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.grouping import parent
from modinspect.rules.rule import Fault, NotAsked, Unchecked, rule


@rule("error", yields_to=("broken-tie",))
def baseline_drift(facts: Facts) -> Iterator[Fault | Unchecked]:
    """A change from the committed snapshot.

    A tensor was added, removed, renamed, reshaped, cast, tied, frozen or unfrozen, or the calls
    come in another order. Each change is one finding; a cut tie is left to `broken-tie`.

    If the change is meant, run `modinspect snapshot` again and commit the result with it.

    Values are no part of a snapshot, so retraining is fine.
    """
    from modinspect.baselines import compare, snapshot_of

    if facts.baseline is None:
        raise NotAsked("there is no baseline")
    now = snapshot_of(facts.report)
    if facts.baseline.calls is not None and now.calls is None:
        yield Unchecked(f"call order: {facts.not_built or 'the model did not run'}")
    for change in compare(facts.baseline, now):
        yield Fault(
            subjects=change.names,
            message=f"Changed since the baseline ({change.kind}): {change.message}.",
            fix="If that is meant, run `modinspect snapshot` again and commit the result.",
            owner=parent(change.names[0]) if change.names else "",
            joint=change.kind in ("tied", "untied", "call-order"),
            traces_to=None if change.kind == "untied" else (),
        )
