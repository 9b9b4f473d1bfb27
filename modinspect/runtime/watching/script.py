"""Running a script as `python` would, under watch."""

import atexit
import builtins
import gc
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Protocol

from msgspec.structs import replace
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from modinspect import guard, paths
from modinspect.errors import InspectError, OwnFault, describe
from modinspect.launchers import given_rank
from modinspect.runtime.events import BeforeBackward
from modinspect.runtime.model import source
from modinspect.runtime.model.source import user_line
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.children import Starts
from modinspect.runtime.watching.loop import LoopSource
from modinspect.runtime.watching.rehearsal import blame
from modinspect.runtime.watching.rehearsal.consumers import has_other_ranks
from modinspect.runtime.watching.rehearsal.director import Cut
from modinspect.runtime.watching.replicas import Replicas
from modinspect.runtime.watching.results import Results, results_of
from modinspect.runtime.watching.stopping import Stop, Stopper
from modinspect.runtime.watching.watcher import Watcher
from modinspect.settings.length import Length
from modinspect.settings.options import Options
from modinspect.text import plural

_SECONDS_FOR_RANKS = 120.0
_SECONDS_TO_REPEAT = 60.0
_PYTHONS_THRESHOLD = 700  # the command line has raised it, and a script's garbage is large
_NEEDS_WHOLE_PASS = (
    "The script needs a whole pass over its data{}, so the rehearsal ended there. "
    "--steps cuts no loader."
)
_UNSETTLED = (
    "The script failed{} after its loaders had been cut short. That may be its own fault, or it "
    "may need a whole pass over its data.\nTo find out, leave out --epochs and use --steps {} or "
    "as many as get that far: then no loader is cut."
)

log = logging.getLogger("modinspect")


class Peers(Starts, Protocol):
    """The other processes of the run, as this one deals with them."""

    is_follower: bool

    def tell_of_training(self) -> None: ...

    def join(self) -> None:
        """The script has come to its last line."""


class Script:
    """A file, or with `is_module` the name of a module. Inside `as_main`, it is `__main__`.

    In a process of multiprocessing's, which has loaded the script itself, `body` is what runs.
    """

    def __init__(
        self,
        name: str,
        arguments: list[str],
        peers: Peers,
        *,
        is_module: bool,
        body: Callable[[], object] | None = None,
    ) -> None:
        self._name, self._arguments, self._is_module = name, arguments, is_module
        self._peers, self._body = peers, body
        self.trains = False
        # Each of srun's tasks may train alone, and report, unless they form a process group.
        self.rank = given_rank(or_task=False) or 0
        self.uncut_steps: int | None = None  # that would soon show whether a cut made it fail
        self._ending: BaseException | None = None
        self._main = ModuleType("__main__")
        self._stopper = Stopper()
        self._results: Results | InspectError | None = None
        self._after_stop = ExitStack()
        self._stopped: str | None = None

    @contextmanager
    def as_main(self) -> Iterator[None]:
        """The script's classes are found through `__main__` until the report is made."""
        if self._body is not None:
            source.script_file = getattr(sys.modules["__main__"], "__file__", None)
            yield
            return
        main, argv, path = sys.modules["__main__"], sys.argv, sys.path[:]
        folder, thresholds = os.getcwd(), gc.get_threshold()
        sys.modules["__main__"], sys.argv = self._main, [self._name, *self._arguments]
        first = folder if self._is_module else os.path.dirname(os.path.realpath(self._name))
        sys.path[: 0 if sys.flags.safe_path else 1] = [first]
        gc.set_threshold(_PYTHONS_THRESHOLD)
        atexit.unregister(gc.freeze)  # the script's objects are finalised at exit, as under python
        try:
            with paths.pinned():
                yield
        finally:
            sys.modules["__main__"], sys.argv, sys.path[:] = main, argv, path
            source.script_file = None
            gc.set_threshold(*thresholds)
            os.chdir(folder)

    def watched(
        self,
        length: Length,
        options: Options,
        sources: Collection[LoopSource],
        prepare: Callable[[Watcher], None] | None = None,
    ) -> Results:
        self._length, self._began = length, time.monotonic()
        self._seconds = options.timeout or _SECONDS_FOR_RANKS
        watcher = self._watcher = Watcher(length.steps, self._enough, sources, stats=options.stats)
        watcher.starts = self._peers
        watcher.bus.subscribe(BeforeBackward, self._training)
        if prepare:
            prepare(watcher)
        if length.rehearses:
            os.environ.setdefault("MPLBACKEND", "Agg")  # or an epoch's `plt.show()` would wait
            passes, direct = watcher.loop.passes, watcher.direction
            watcher.director = direct(passes, length.epochs, self._seal, watcher.have_enough)
        failure: BaseException | str | None = None
        streams = sys.stdout, sys.stderr
        watcher.start()
        try:
            with self._stopper.around_script(sys._getframe(), options.timeout, self._progress):
                self._body() if self._body else exec(self._code(), vars(self._main))
                self._peers.join()
        except SystemExit as leaving:
            failure, self._ending = _exit_message(leaving.code), leaving
        except KeyboardInterrupt:
            failure = "The script was interrupted."
        except InspectError:
            raise
        except BaseException as error:
            failure = self._ending = None if isinstance(error, Stop) else error
        finally:
            watcher.end()()
            self._after_stop.close()
            sys.stdout, sys.stderr = streams
        if isinstance(self._results, InspectError):
            raise self._results
        if self._results is None:
            reason = self._stopper.reason or self._unless_due_to_cut(failure)
            self._results = results_of(watcher, failure=reason, rank_seconds=self._seconds)
        if (replicas := watcher.bus.add(Replicas)).store is not None:
            self.rank = replicas.rank  # spawn sets no variable for it
        return replace(self._results, stopped=self._stopped)

    @property
    def is_late(self) -> bool:
        return self._stopper.is_late

    def relieve(self) -> None:
        """From another thread: stop it, since another process has seen the training."""
        self._stopper.relieve()

    def end_as_it_did(self) -> None:
        """For whoever started this process, and reads its exit code."""
        if self._stopper.signal is not None:
            signal.raise_signal(self._stopper.signal)
        if self._ending is not None:
            raise self._ending

    def _training(self, _: BeforeBackward) -> None:
        if not self.trains:
            self.trains, self._began = True, time.monotonic()
            if self._length.is_repeat:
                self._seal()
            guard.training_begins()
            self._peers.tell_of_training()

    def _seal(self) -> None:
        """A shortened script can reach its last lines, which upload and shut machines down."""
        guard.seal(self._stop_before)

    def _stop_before(self, call: str) -> None:
        place = stack.user_place()
        where = " at {}:{}".format(*place) if place else ""
        self._stopped = self._stopped or f"The script was stopped before {call}{where}."
        director = self._watcher.director
        if director and director.expects_training and not self._watcher.loop.steps.passes:
            self._stopper.reason = "It had not trained yet. Use --steps, which cuts no loader."
        elif self._watcher.is_on:
            self._watcher.have_enough()
        self._stopper.stop()

    def _unless_due_to_cut(self, failure: BaseException | str | None) -> BaseException | str | None:
        director = self._watcher.director
        if not isinstance(failure, BaseException) or director is None or not director.cuts:
            return failure
        cuts, passes = director.cuts, self._watcher.loop.passes
        if not blame.may_be_due_to(failure):
            self._stopped = "Loaders had been cut short. If that is why it failed, use --steps."
            return failure
        steps = blame.steps_to_settle(cuts, passes)
        self.uncut_steps = steps if self._is_quick_uncut(cuts) else None
        line = user_line(traceback.extract_tb(failure.__traceback__))
        what = f"{f' at {line}' if line else ''} ({describe(failure)})"
        if not (passes.steps.taken and blame.is_due_to(cuts, failure)):
            log.debug("", exc_info=failure)
            return _UNSETTLED.format(what, steps or "N")
        self._watcher.ending, self._stopped = "cut", _NEEDS_WHOLE_PASS.format(what)
        return None

    def _is_quick_uncut(self, cuts: list[Cut]) -> bool:
        if has_other_ranks() or not all(cut.all_batches for cut in cuts):
            return False
        longer = max(cut.all_batches / max(cut.batches, 1) for cut in cuts)
        return (time.monotonic() - self._began) * longer <= _SECONDS_TO_REPEAT

    def _enough(self) -> None:
        """The results are taken now, since cleaning up may destroy the process group."""
        self._watcher.end()
        try:
            self._results = results_of(self._watcher, rank_seconds=self._seconds)
        except Exception as error:
            self._results = error if isinstance(error, InspectError) else OwnFault(error)
        self._after_stop.enter_context(register_module_forward_pre_hook(self._stopper.refuse))
        self._after_stop.enter_context(register_optimizer_step_pre_hook(self._stopper.refuse))
        self._stopper.stop()

    def _progress(self) -> str | None:
        steps = self._watcher.loop.steps
        is_elsewhere = not self.trains and (self._peers.is_follower or guard.has_trained())
        if given_rank() or is_elsewhere or not self._watcher.is_on:
            return None
        calls, passes = plural(self._watcher.calls, "module call"), f"{steps.passes:,} backward"
        seen = f"{steps.taken} of {steps.wanted} steps seen"
        if self._watcher.director and self._watcher.loop.passes.could_cut:
            seen = f"{plural(steps.taken, 'step')} seen, in epoch {self._watcher.loop.passes.epoch}"
        return f"{seen} ({calls}, {passes}). Ctrl-C reports."

    def _code(self) -> CodeType:
        main = self._main
        if self._is_module:
            spec = _spec_of(self._name)
            vars(main).update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
            sys.argv[0] = file = str(spec.origin)
            code: CodeType = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
        else:
            file = os.path.abspath(self._name)
            main.__loader__ = loader = SourceFileLoader("__main__", file)
            code = compile(loader.get_data(file), file, "exec", dont_inherit=True)
        vars(main).update(__file__=file, __cached__=None, __builtins__=builtins)
        source.script_file = file
        return code


def _spec_of(name: str) -> ModuleSpec:
    try:
        spec = find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        hint = " Leave out -m to run a file." if name.endswith(".py") else ""
        raise InspectError(f"There is no module {name} to run.{hint}")
    return spec if spec.submodule_search_locations is None else _spec_of(f"{name}.__main__")


def _exit_message(code: object) -> str | None:
    if code is None or code == 0:
        return None
    return (
        f"The script exited with code {code}."
        if type(code) is int
        else f"The script exited: {code}"
    )
