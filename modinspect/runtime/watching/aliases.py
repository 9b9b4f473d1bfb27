"""The variables of a script that hold one model's weights, as `target = network` makes two do."""

import re
from collections.abc import Iterator

from modinspect.report.loop import Evidence
from modinspect.runtime.model.tree import type_name, unwrap
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.models import Model, module_variables


def aliases_of(model: Model) -> Iterator[Evidence]:
    """Each has the line that assigns it, unless it is an argument or a condition picks it."""
    if model.is_sharded or not model.has_backward:
        return
    own = [tensor.data_ptr() for tensor in model.parameters().values()]
    for name, held in dict(module_variables()).items():
        module = unwrap(held)
        if type_name(module) == model.type and any(own):
            theirs = Model(module, name, []).parameters().values()
            if [tensor.data_ptr() for tensor in theirs] == own:
                assigned = rf"^\s*(self\.)?{re.escape(name.rpartition('.')[2])}\s*=(?!.*\belse\b|=)"
                lines = stack.matching_lines(assigned)
                place = lines[0] if len(lines) == 1 else None
                yield Evidence(topic="alias", cause="shared", about=name, place=place)
