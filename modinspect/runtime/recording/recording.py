"""A passive recording of whatever runs inside a block."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from modinspect.names import parent
from modinspect.runtime.model.tree import Tree, is_container, type_name
from modinspect.runtime.recording.drivers import cpp, data_parallel, eager, fx, script
from modinspect.runtime.recording.naming import Names
from modinspect.runtime.recording.recorder import Recorder


class Recording:
    """The recorder, with the drivers that feed it. It runs nothing, and changes no result.

    Observers go in `recorder.listeners`. With `new_roots`, every module that is called is
    recorded; without, only the `roots` and what they call.
    """

    def __init__(
        self,
        roots: Sequence[Tree] = (),
        *,
        new_roots: bool = False,
        method: str = "forward",
        keep_failures: bool = False,
    ) -> None:
        self.recorder = Recorder(keep_failures=keep_failures)
        self.names = Names()
        self.notes: list[str] = []
        self._roots, self._new_roots, self._method = roots, new_roots, method
        self._drivers = ExitStack()

    def __enter__(self) -> Self:
        recorder, names = self.recorder, self.names
        with ExitStack() as stack:
            for tree in self._roots:
                names.add(tree, type_name(tree.modules[0]))
                stack.enter_context(script.watch(recorder, names, tree, self.notes))
                fx.watch(recorder, tree)
                stack.enter_context(cpp.watch(recorder, tree, self._method))
            if self._new_roots:  # a step of ours runs the model without its DataParallel
                stack.enter_context(data_parallel.watch(recorder))
            stack.enter_context(eager.watch(recorder, names, new_roots=self._new_roots))
            self._drivers = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._drivers.close()


def uncalled(tree: Tree, called: set[str]) -> tuple[str, ...]:
    """Modules that never ran, nor did anything inside them."""
    ran = set(called)
    for name, module in reversed(tree.named):
        if name in ran or tree.fqn(module) in ran:
            ran.update((name, parent(name)))
    ran.update(map(tree.fqn, tree.graph_parts))
    idle = (module for module in tree.modules if ran.isdisjoint(tree.names[id(module)]))
    return tuple(tree.fqn(module) for module in idle if not is_container(module))
