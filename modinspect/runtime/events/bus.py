"""Hands each event to the collectors that have subscribed to it, and keeps their errors apart."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

from torch import nn

from modinspect.errors import InspectError, OwnFault
from modinspect.facts import CannotCheck
from modinspect.runtime.events import Entered, Exited
from modinspect.runtime.model.capture import is_capturing
from modinspect.runtime.private.watching import unobserved
from modinspect.runtime.recording.naming import Names
from modinspect.runtime.recording.recorder import Frame, Recorder

Event = TypeVar("Event")
Some = TypeVar("Some", bound="Collector")
Handler = Callable[[Any, Event], None]

log = logging.getLogger("modinspect")


def on(event: type[Event], *names: str) -> Callable[[Handler[Event]], Handler[Any]]:
    """Subscribe a collector's method. For `FunctionRan`, `names` choose the functions."""

    def subscribe(method: Handler[Event]) -> Handler[Event]:
        vars(method).setdefault("topics", []).extend(names or [event])
        return method

    return subscribe


class Collector:
    """Records what events show. It judges nothing, and changes no value or random state."""

    def __init__(self, bus: "Bus") -> None:
        self.bus, self.recorder = bus, bus.recorder
        self.failure: Exception | None = None
        self.others: list[Collector] = []

    def start(self) -> None:
        """Set up the records. A hook of the collector's own goes into `self.bus.undo`."""

    def using(self, kind: type[Some]) -> Some:
        """Call in `start`. The other gets each event first, and its failure is this one's too."""
        self.others.append(other := self.bus.add(kind))
        return other

    def guarded(self, function: Callable[..., object]) -> Callable[..., None]:
        """For a hook of the collector's own. It does nothing while a graph is captured."""
        call = self.contained(function)
        return lambda *args, **kwargs: None if is_capturing() else call(*args, **kwargs)

    def contained(self, function: Callable[..., object]) -> Callable[..., None]:
        """After an error it does nothing any more."""

        def call(*args: Any, **kwargs: Any) -> None:
            try:
                if self.failure is None:
                    function(*args, **kwargs)
            except Exception as error:
                self.failure = error

        return call

    def require_sound(self) -> None:
        if self.failure is not None:
            raise self.failure
        for other in self.others:
            other.require_sound()


class Bus:
    """A recorder's listener. `driver` is the `Step` or the `Loop` whose events these are."""

    def __init__(self, recorder: Recorder, names: Names, driver: Any) -> None:
        self.recorder, self.driver, self._names = recorder, driver, names.by_id
        self.undo = ExitStack()
        # By the event's type, or by a function's name.
        self.handlers: defaultdict[Any, list[Callable[[Any], object]]] = defaultdict(list)
        self._collectors: dict[type[Collector], Collector] = {}

    def add(self, kind: type[Some]) -> Some:
        if kind not in self._collectors:
            collector = self._collectors[kind] = kind(self)
            collector.contained(collector.start)()
            for name in dir(kind):
                for topic in getattr(getattr(kind, name), "topics", ()):
                    self.handlers[topic].append(collector.contained(getattr(collector, name)))
        return cast(Some, self._collectors[kind])

    def collected(self, kind: type[Some]) -> Some:
        """It raises what the collector raised."""
        self._collectors[kind].require_sound()
        return cast(Some, self._collectors[kind])

    def subscribe(
        self, event: type[Event], handler: Callable[[Event], object], *names: str
    ) -> None:
        """For a driver's own use: an `Exception` in the handler ends the run, as our fault."""
        for topic in names or (event,):
            self.handlers[topic].append(handler)

    def send(self, event: object, topic: object = None) -> None:
        if self.recorder.fault is not None:
            return  # the driver has failed, and what it tells from then on may be false
        for handler in self.handlers.get(topic or type(event), ()):
            try:
                handler(event)
            except Exception as error:
                self.recorder.blame_observer(error)

    def clear(self) -> None:
        """Let go of what the collectors hold."""
        for collector in self._collectors.values():
            vars(collector).clear()
        self.handlers.clear()

    def module_of(self, frame: Frame | None) -> nn.Module | None:
        name = frame and self._names.get(frame.source)
        return name.module() if name else None

    def entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with unobserved():
            self.send(Entered(frame, self.module_of(frame), args, kwargs))

    def exited(self, frame: Frame, output: Any) -> None:
        with unobserved():
            self.send(Exited(frame, self.module_of(frame), output))


def fact_from(make: Callable[..., Any], *args: Any) -> Any:
    """The fact, or else the exception that the rules which need it will be skipped with."""
    try:
        return make(*args)
    except CannotCheck as reason:
        return type(reason)(str(reason), asked=reason.asked)  # a traceback would keep the model
    except Exception as error:
        if isinstance(error, InspectError) and not isinstance(error, OwnFault):
            raise
        log.debug("", exc_info=True)
        return CannotCheck(error if isinstance(error, OwnFault) else OwnFault(error), asked=True)
