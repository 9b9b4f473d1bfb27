"""The operators of each call, for `--ops`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace
from torch import Tensor, UntypedStorage, nn

from modinspect.names import join
from modinspect.report.cost import Operator, Phase
from modinspect.runtime import private
from modinspect.runtime.model.nested import shape_of, tensors_among
from modinspect.runtime.model.storages import dense_parts, storages_of
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.recording.operators import OperatorRan, operator_name
from modinspect.runtime.recording.recomputing import Attribution, Recomputing
from modinspect.runtime.recording.recorder import Frame, Listener, Recorder


class Listing(Listener):
    """Listens to both the recorder and the operators, to put them in one order."""

    def __init__(self, recorder: Recorder, tree: Tree, recomputing: Recomputing) -> None:
        self._recorder = recorder
        self._recomputing = recomputing
        self._parameters = _Parameters(tree)
        self._events: list[tuple[Attribution, Operator | None]] = []  # None: the call was entered

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._events.append((Attribution(frame), None))

    def ran(self, ran: OperatorRan) -> None:
        name, frame, phase = operator_name(ran.operator), ran.frame, ran.phase
        # Autograd detaches what it saves, but only when a dispatch mode is looking.
        if frame is None or name == "aten.detach":
            return
        inputs = tensors_among(*ran.args, *ran.kwargs.values())
        read = (name for tensor in inputs for name in self._parameters.behind(tensor, frame))
        record = Operator(
            name=name,
            # A recomputed call has a forward of its own, like any other.
            phase="forward" if self._recorder.open_frame() is frame else phase,
            inputs=tuple(map(shape_of, inputs)),
            outputs=tuple(map(shape_of, tensors_among(ran.result))),
            parameters=tuple(dict.fromkeys(read)),
        )
        self._events.append((self._recomputing.attribute(frame, phase), record))

    def by_call(self) -> defaultdict[int, list[Operator]]:
        done: defaultdict[int, list[Operator]] = defaultdict(list)
        waiting: defaultdict[tuple[Frame, Phase], list[int]] = defaultdict(list)
        begun: set[tuple[Frame, Phase]] = set()
        for attribution, record in self._events:
            frame, phase = attribution.frame, record.phase if record else "forward"
            while (frame, phase) not in begun and frame.parent is not None:
                begun.add((frame, phase))
                if phase == "forward" and frame.recompute and not frame.parent.recompute:
                    break
                earlier = done[frame.parent.id]
                for index in waiting.pop((frame.parent, phase), ()):
                    earlier[index] = replace(earlier[index], before=frame.id)
                frame = frame.parent
            if record is not None:
                waiting[attribution.frame, phase].append(len(done[attribution.frame.id]))
                done[attribution.frame.id].append(record)
        return done


class _Parameters:
    """Finds parameters by their memory, since a matrix product reads a transposed view."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._modules = {id(module): module for module in tree.modules}
        self._places: WeakKeyDictionary[UntypedStorage, dict[range, str]] = WeakKeyDictionary()
        for name, kind, tensor in tree.tensors():
            if kind == "parameter":
                self._add(name, tensor)

    def behind(self, tensor: Tensor, frame: Frame) -> Iterator[str]:
        for storage in storages_of(tensor):
            if storage not in self._places and isinstance(tensor, nn.Parameter):
                self._add_late(frame)
            places = self._places.get(storage, {})
            if len(places) > 1:
                used = _extent(tensor)
                places = {
                    p: n for p, n in places.items() if p.start < used.stop and used.start < p.stop
                }
            yield from places.values()

    def _add(self, name: str, tensor: Tensor) -> None:
        for part in dense_parts(tensor):
            for storage in storages_of(part):
                self._places.setdefault(storage, {}).setdefault(_extent(part), name)

    def _add_late(self, frame: Frame) -> None:
        """A lazy layer, or one that FSDP gathers, has its parameters only once it runs."""
        if (module := self._modules.get(frame.source)) is not None:
            for name, tensor in private.own_parameters(module).items():
                if tensor is not None:
                    self._add(join(self._tree.fqn(module), name), tensor)


def _extent(tensor: Tensor) -> range:
    """The bytes of its storage, from a tensor's first element to its last."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())
