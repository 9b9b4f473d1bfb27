"""C++ frontend modules, whose children take no hooks: calls are inferred from parameter reads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import Tensor
from torch.nn.cpp import ModuleWrapper

from modinspect.runtime import private
from modinspect.runtime.model.nested import all_tensors, value_of
from modinspect.runtime.model.tree import Tree, own_tensors, type_name
from modinspect.runtime.recording.recorder import Frame, Recorder

Path = tuple[tuple[str, str], ...]  # the fqn and type of each module from the wrapper down


@contextmanager
def watch(recorder: Recorder, tree: Tree, method: str) -> Iterator[None]:
    with ExitStack() as undo:
        for wrapper in tree.instances(ModuleWrapper):
            for name in {"forward", method} & vars(wrapper).keys():
                original = vars(wrapper)[name]
                undo.callback(vars(wrapper).__setitem__, name, original)
                vars(wrapper)[name] = _inferring(original, recorder, wrapper, tree.fqn(wrapper))
        yield


def _inferring(run: Callable[..., Any], recorder: Recorder, wrapper: Any, fqn: str) -> Any:
    @wraps(run)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with _Reads(recorder, Tree(wrapper, fqn)) as reads:
            output = run(*args, **kwargs)
        reads.leave(0)
        return output

    return forward


class _Reads(private.DispatchMode):
    """A module's call lasts for as long as operators read its tensors, or what was made of them."""

    def __init__(self, recorder: Recorder, tree: Tree) -> None:
        super().__init__()
        self._recorder = recorder
        self._owners: dict[int, tuple[Tensor, Path]] = {}
        self._open: list[Frame] = []
        self._read: set[int] = set()
        self._last_output: Any = None
        self._reading = False
        # A mode sees an operator after autograd has made its node, so marks go one step back.
        self._number = private.next_sequence_number()
        paths: dict[str, Path] = {}
        for fqn, module in tree.named[1:]:
            paths[fqn] = (*paths.get(fqn.rpartition(".")[0], ()), (fqn, type_name(module)))
            for tensor in own_tensors(module):
                self._owners.setdefault(id(tensor), (tensor, paths[fqn]))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tensors = all_tensors((args, kwargs))
        state = [tensor for tensor in tensors if id(tensor) in self._owners]
        data = [tensor for tensor in tensors if id(tensor) not in self._owners]
        path = self._owners[id(state[0])][1] if state else None
        if path is not None:
            self._move_to(path, again=any(id(t) in self._read and t.requires_grad for t in state))
            self._read.update(map(id, state))
            for frame in self._open:
                frame.inputs = frame.inputs or tuple(map(value_of, data))
            self._reading = True
        elif data and self._reading:
            self.leave(len(self._open) - 1)
            self._reading = False

        output = operator(*args, **(kwargs or {}))
        results = all_tensors(output)
        if path is not None and not data:
            # Such as the transpose of a weight: reading it is reading the weight.
            self._owners |= {id(result): (result, path) for result in results}
        elif data:
            self._last_output = results[:1]
        self._number = private.next_sequence_number()
        return output

    def leave(self, depth: int) -> None:
        while len(self._open) > depth:
            self._open.pop()
            self._recorder.exit(self._last_output)
            self._recorder.backdate(self._number)
            self._read.clear()

    def _move_to(self, path: Path, again: bool) -> None:
        """`again`: a parameter is read a second time, so its module has been called anew."""
        kept = 0
        while (
            kept < min(len(path) - again, len(self._open)) and self._open[kept].fqn == path[kept][0]
        ):
            kept += 1
        self.leave(kept)
        for fqn, type in path[kept:]:
            self._open.append(self._recorder.enter(fqn, type, (), {}))
            self._open[-1].inferred = True
            self._recorder.backdate(self._number)
