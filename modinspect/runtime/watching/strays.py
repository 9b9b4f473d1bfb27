"""The registration rules on a real loop, where an optimizer may hold what a model does not."""

from msgspec.structs import replace

from modinspect.report.observations import Observations, Stray
from modinspect.runtime.watching.events import Events
from modinspect.runtime.watching.models import Model


def as_trained(seen: Observations, model: Model, events: Events) -> Observations:
    """Without the strays that train all the same, and with the plain tensors that do not."""
    if not events.steps.passes:
        return seen
    untrained = events.ledger.untrained_strangers(events.optimizers.held())
    if untrained or events.ledger.saw_passing_parameter:
        plain = (
            Stray(name=held.name, owner=held.owner, kind="parameter", how="plain")
            for key, held in model.plain_leaves.items()
            if key in untrained
        )
        return replace(seen, held=tuple(dict.fromkeys((*seen.held, *plain))))

    def remaining(strays: tuple[Stray, ...]) -> tuple[Stray, ...]:
        # A layer in a list is still missing from the state dict, which is worth a note.
        return tuple(
            replace(stray, frozen=stray.kind == "module")
            for stray in strays
            if stray.kind == "tensor" or (stray.kind == "module" and stray.how == "held")
        )

    return replace(seen, held=remaining(seen.held), read=remaining(seen.read))
