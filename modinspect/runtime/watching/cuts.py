"""Why a parameter gets no gradient from the script's loss, as far as watching can tell."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modinspect.report.loop import Place
from modinspect.report.observations import Cause
from modinspect.runtime import private
from modinspect.runtime.watching import stack

# By the name of a torch function.
CUTTING: dict[str, Cause] = {
    **dict.fromkeys(("detach", "detach_", "data", "tensor"), "detach"),
    **dict.fromkeys(("item", "tolist", "argmax", "argmin", "long", "int", "__float__"), "number"),
}
CHOOSING = frozenset(
    ("topk", "argmax", "argmin", "max", "sort", "nonzero", "unique", "multinomial", "bincount")
) | {"__bool__", "item", "tolist"}
# What explains a missing gradient best comes first: scripts log with `.item()` too.
_RANKED: tuple[Cause, ...] = ("detach", "ignored", "number")
_RANKED_IF_ALL_IS_CUT: tuple[Cause, ...] = ("detach", "number", "ignored")


class Reason(NamedTuple):
    cause: Cause
    call: int  # the id of the module that was running, or 0
    operator: str = ""
    place: Place | None = None


class Cuts:
    def __init__(self) -> None:
        self.pending: set[int] = set()  # the ids of trainable parameters without a gradient so far
        self.deciding: set[int] = set()  # the ids of modules whose control flow depends on values
        self._reads: dict[int, Reason] = {}
        self._recent: defaultdict[Cause, dict[int, Reason]] = defaultdict(dict)
        self._before_pass: dict[int, Reason] = {}
        self._at_step: dict[int, Reason] = {}
        self._walked: defaultdict[Cause, set[int]] = defaultdict(set)

    def read(self, inputs: list[Tensor], call: int, operator: str) -> None:
        for key in self.pending.intersection(map(id, inputs)):
            if torch.is_grad_enabled():
                self._reads[key] = Reason("discarded", call, operator)
            elif key not in self._reads:
                self._reads[key] = _without_grad(call, operator)

    def cut(self, tensors: Iterable[Tensor], cause: Cause, call: int, operator: str) -> None:
        """The graph behind these tensors ends here, or leaves the model."""
        walked, found = self._walked[cause], self._recent[cause]
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        keys = []
        while nodes:
            node = nodes.pop()
            if type(node) is private.AccumulateGrad:
                keys.append(id(node.variable))
            elif node is not None and (number := private.sequence_number(node)) not in walked:
                walked.add(number)  # and not the node, which would keep its graph alive
                nodes += [earlier for earlier, _ in node.next_functions]
        if fresh := self.pending.intersection(keys).difference(found):
            place = None if cause == "ignored" else stack.user_place()
            found |= dict.fromkeys(fresh, Reason(cause, call, operator, place))

    def passing(self, place: Place | None, *, reaches_any: bool) -> None:
        """A backward pass begins, so what was cut since the last one was cut from this."""
        for cause in reversed(_RANKED if reaches_any else _RANKED_IF_ALL_IS_CUT):
            for key, reason in self._recent.pop(cause, {}).items():
                self._before_pass[key] = reason._replace(place=reason.place or place)
        self._walked.clear()

    def stepping(self, tensors: list[Tensor]) -> None:
        """A GAN rightly detaches before one optimizer's step. Only the other's tells the fault."""
        for key in self._before_pass.keys() & set(map(id, tensors)):
            self._at_step.setdefault(key, self._before_pass[key])

    def reason(self, tensor: Tensor) -> Reason | None:
        """Why the tensor's gradient was cut. None if nothing was seen to read it."""
        key = id(tensor)
        return self._at_step.get(key) or self._before_pass.get(key) or self._reads.get(key)


def _without_grad(call: int, operator: str) -> Reason:
    names = (frame.f_code.co_qualname for frame in stack.frames())
    if "CheckpointFunction.forward" in names:
        return Reason("checkpoint", call, operator, _line_of("checkpoint"))
    return Reason("no_grad", call, operator, _line_of("no_grad|inference_mode"))


def _line_of(words: str) -> Place | None:
    """The innermost running line of the user's that has one of these words just above it."""
    places = [stack.user_place(frame) for frame in stack.user_frames()]
    for place in filter(None, places):
        found = stack.find_line(rf"\b({words})\(", place)
        if found and found[0] == place[0] and 0 <= place[1] - found[1] <= 10:
            return found
    return next(iter(places), None)
