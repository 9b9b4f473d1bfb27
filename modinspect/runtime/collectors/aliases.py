"""The variables of a script that hold one model's weights, as `target = network` makes two do."""

import re

from modinspect.facts import Place
from modinspect.facts.training import Alias
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.tree import type_name, unwrap
from modinspect.runtime.watching import keeping, stack
from modinspect.runtime.watching.events import AfterBackward
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.models import Model, module_variables
from modinspect.source import text_at

_PASSES_OF_OTHERS = 4


class _LastTrained(LoopCollector):
    def start(self) -> None:
        self.at: dict[Model, int] = {}  # the number of the last pass through it

    @on(AfterBackward)
    def passed(self, event: AfterBackward) -> None:
        self.at |= {use.model: self.loop.steps.passes for use in event.uses}

    def has_finished(self, model: Model) -> bool:
        """As when a model that has been trained goes on as the teacher of another."""
        return self.loop.steps.passes - self.at.get(model, 0) >= _PASSES_OF_OTHERS


@from_loop
def aliases(trained: _LastTrained, model: Model) -> tuple[Alias, ...]:
    """Each has the line that assigns it, unless it is an argument or a condition picks it."""
    if model.is_sharded or not model.has_backward:
        return ()
    has_finished = trained.has_finished(model)
    own, found = [tensor.data_ptr() for tensor in model.parameters().values()], []
    for name, held in dict(module_variables()).items():
        if type_name(unwrap(held)) == model.type and any(own):
            theirs = Model(unwrap(held), name, []).parameters().values()
            if [tensor.data_ptr() for tensor in theirs] == own:
                assigned = rf"^\s*(self\.)?{re.escape(name.rpartition('.')[2])}\s*=(?!.*\belse\b|=)"
                lines = stack.matching_lines(assigned)
                best = _kept_as_best(name)
                if best or not has_finished:
                    place = best or (lines[0] if len(lines) == 1 else None)
                    found.append(Alias(name, place, bool(best)))
    return tuple(found)


def _kept_as_best(name: str) -> Place | None:
    """The line with `best = model`, under a comparison of scores."""
    assigned = rf"^\s*{re.escape(name)}\s*=\s*(copy\.copy\()?(\w+)\)?\s*$"
    for place in stack.matching_lines(assigned):
        match = re.search(assigned, text_at(*place).partition("#")[0])
        if match and match[2] != "None" and keeping.keeps_a_record(*place):
            return None if keeping.is_rebuilt_around(place, match[2]) else place
    return None
