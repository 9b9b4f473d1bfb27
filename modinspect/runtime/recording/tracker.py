"""A replacement for `torch.utils.module_tracker.ModuleTracker` that is right in backward."""

from contextlib import ExitStack
from typing import Self

from modinspect.report.calls import Call
from modinspect.runtime import private
from modinspect.runtime.recording.drivers import eager
from modinspect.runtime.recording.naming import Names
from modinspect.runtime.recording.recorder import Frame, Recorder


class ModuleTracker:
    """Tells which modules are running, from inside any forward or backward pass in its block.

    ::

        with ModuleTracker() as tracker:
            model.fc.register_forward_hook(lambda *_: print(tracker.parents, tracker.is_bw))
            model(x).sum().backward()
        print([call.fqn for call in tracker.calls])

    It changes no result, and holds no tensor and no module. It sees calls through torch's global
    hooks, so it cannot see these:

    - calls inside code that `torch.compile` has compiled, which compiles just as it does outside
      the block. To see them, add `torch.compiler.set_stance("force_eager")`;
    - calls inside TorchScript, an exported graph or a C++ module. `modinspect.trace` sees those;
    - a direct `module.forward(x)`, and the children of a `TransformerEncoderLayer` that takes its
      fused path, in eval mode without gradients.

    The list of calls grows for as long as the block lasts, so enter it anew for each step.
    """

    def __init__(self) -> None:
        self._names = Names()
        self._recorder = Recorder()
        self._hooks = ExitStack()
        self._depth = 0
        self._holders: dict[int, Frame] = {}
        self._indexed = 0

    @property
    def parents(self) -> set[str]:
        """`"Global"`, and the name of each call that the current work belongs to."""
        frame = (self._recorder.current() or self._accumulating()) if self._depth else None
        parents = {"Global"}
        if frame is not None:
            lineage = frame.lineage()
            outermost = self._names.by_id[lineage[-1].source].root
            parents.update(f"{outermost}.{f.fqn}" if f.fqn else outermost for f in lineage)
        return parents

    @property
    def is_bw(self) -> bool:
        """Whether a backward pass is running."""
        return private.in_backward()

    @property
    def calls(self) -> tuple[Call, ...]:
        """The calls since the block began, in order of entry, as a report has them."""
        return self._recorder.calls()

    def _accumulating(self) -> Frame | None:
        """In a hook on a parameter: the latest call of the nearest module that holds it."""
        node = private.running_node()
        if type(node) is not private.AccumulateGrad:
            return None
        fresh = self._recorder.frames[self._indexed :]
        self._indexed += len(fresh)
        for frame in fresh:
            if (module := self._names.by_id[frame.source].module()) is not None:
                self._holders |= dict.fromkeys(map(id, module.parameters()), frame)
        return self._holders.get(id(node.variable))

    def __enter__(self) -> Self:
        if not self._depth:
            self._names, self._recorder = Names(), Recorder()
            self._holders, self._indexed = {}, 0
            self._hooks.enter_context(eager.watch(self._recorder, self._names, new_roots=True))
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._hooks.close()
