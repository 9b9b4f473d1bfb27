"""A fault in one of these probes is a skip of its rule, and never fails a lint."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from modinspect.errors import describe
from modinspect.report.observations import CannotCheck
from modinspect.runtime.probes.first_step import FirstStep
from modinspect.runtime.probes.runs import Runs

log = logging.getLogger("modinspect")


class Watcher:
    """What an observer enters as. It keeps its own first error, for `watched` to raise."""

    failure: str | None = None

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or _reason(error)


Some = TypeVar("Some", bound=Watcher)
Rest = ParamSpec("Rest")


def forgiven(
    method: Callable[Concatenate[Some, Rest], None],
) -> Callable[Concatenate[Some, Rest], None]:
    @wraps(method)
    def guarded(watcher: Some, /, *args: Rest.args, **kwargs: Rest.kwargs) -> None:
        with watcher.forgiving():
            method(watcher, *args, **kwargs)

    return guarded


def watched(first: FirstStep, question: str) -> Any:
    watcher = first.observed[question]
    if watcher.failure is not None:
        raise CannotCheck(watcher.failure)
    return watcher


def skipped_on_error(answer: Callable[[Runs], Any]) -> Callable[[Runs], Any]:
    def guarded(runs: Runs) -> Any:
        try:
            return answer(runs)
        except CannotCheck:
            raise
        except Exception as error:
            raise CannotCheck(_reason(error)) from error

    return guarded


def _reason(error: Exception) -> str:
    log.debug("", exc_info=error)
    return f"modinspect could not read this model's values ({describe(error)})"
