"""Results go to standard output or a file; everything else goes to standard error."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct
from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.jobs.ranks import launch
from modinspect.jobs.writing import refuse_to_destroy, write_atomically
from modinspect.masking import masked
from modinspect.render import Display, render
from modinspect.report.model import Report
from modinspect.report.printable import Printable
from modinspect.subject import Subject
from modinspect.text import printable_lines

_FORMAT_OF_ENDING = {
    ".json": "json", ".html": "html", ".htm": "html", ".md": "markdown", ".csv": "csv",
    ".sarif": "sarif", ".xml": "junit", ".dot": "dot", ".gv": "dot", ".py": "python",
}  # fmt: skip


class Output(Struct, frozen=True, kw_only=True):
    stdout: TextIO
    format: str
    path: Path | None
    display: Display
    is_snapshot: bool = False

    def refuse_to_overwrite(
        self, subjects: Iterable[Subject], others: Iterable[Path | None] = ()
    ) -> None:
        """Call before the work: `-o` must name nothing that the command reads or a user needs."""
        if self.path is None or not self.path.is_file():
            return
        read = [str(other) for other in others if other]
        for subject in subjects:
            options = subject.options
            specs = filter(
                None, (subject.name, options.model, options.input_file, *options.imports)
            )
            read += [name for spec in specs for name in (spec, spec.rpartition(":")[0])]
        for name in map(os.path.expanduser, read):
            if os.path.exists(name) and self.path.samefile(name):
                raise InspectError(f"-o {self.path} would overwrite {name}. Choose another file.")
        refuse_to_destroy(self.path, by_snapshot=self.is_snapshot)

    def show(self, report: Printable, **display: Any) -> None:
        """Render the report in the chosen format, and give each model's error to stderr."""
        terminal = self.path is None and self.stdout.isatty()
        color = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        shown = replace(self.display, width=self._width(terminal), color=color, **display)
        models = getattr(report, "models", ())
        errors = [
            model.error
            if len(models) == 1 or model.target in model.error
            else f"{model.target}: {model.error}"
            for model in models
            if model.error
        ]
        # Where nothing could be traced, what to do about it matters more than the file's totals.
        advice_first = report.command == "trace" and [bool(m.calls) for m in models] == [False]
        for error in errors if advice_first else ():
            complain(error)
        self.write(render(report, self.format, shown))
        for note in (n for model in models for n in model.notes) if self.format == "csv" else ():
            complain(note, label="note")  # a table has no place for it
        for error in () if advice_first else errors:
            complain(error)
        if self.format == "concise" and isinstance(report, Report):
            from modinspect.render.lint_facts import verdict

            complain(verdict(report), label=report.command)  # no line does not mean all checked

    def write(self, text: str) -> None:
        if launch.is_silent():
            return
        if self.path is not None:
            refuse_to_destroy(self.path, by_snapshot=self.is_snapshot)
            write_atomically(self.path, text)
            return
        try:
            self.stdout.write(text)
            self.stdout.flush()
        except OSError as error:
            # Leave nothing for Python to flush, and fail on, at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stdout.fileno())
            if not isinstance(error, BrokenPipeError):  # then the reader has just seen enough
                raise InspectError(f"Cannot write to standard output: {error.strerror}.") from error

    def _width(self, terminal: bool) -> int:
        if (columns := os.environ.get("COLUMNS", "")).isdigit() and int(columns):
            return int(columns)
        # Windows measures only descriptors 0 to 2, and calls NUL a terminal.
        for descriptor in (self.stdout.fileno(), 2) if terminal else ():
            with suppress(OSError, ValueError):
                return os.get_terminal_size(descriptor).columns or self.display.width
        return self.display.width


def destination(typed: Path | None) -> Path | None:
    """None for standard output, under any of its names: we have pointed descriptor 1 elsewhere."""
    if typed is None or str(typed) in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"):
        return None
    return Path(os.path.expanduser(typed))


def format_for(path: Path | None, formats: Sequence[str]) -> str:
    """The format that the file's ending names, where `--format` was not given."""
    name = path.name.lower().replace(".sarif.json", ".sarif") if path and formats else ""
    format = _FORMAT_OF_ENDING.get(os.path.splitext(name)[1], "text")
    if format in formats or not formats:
        return format
    complain(f"This command has no {format} format, so {path} gets text.", label="note")
    return "text"


def complain(message: str, label: str = "error") -> None:
    if not launch.is_silent() and sys.stderr is not None:
        with suppress(OSError, ValueError):  # the exit code still tells
            print(f"{label}: " + "\n".join(printable_lines(masked(message))), file=sys.stderr)


class _ClosedOutput(io.StringIO):
    def write(self, text: str) -> int:
        raise InspectError("Cannot write to standard output: it is closed.")


@contextmanager
def model_output_to_stderr() -> Iterator[TextIO]:
    """Yield the real standard output, while all that a model prints goes to standard error."""
    stdout: TextIO = sys.stdout or _ClosedOutput()
    with redirect_stdout(sys.stderr):
        if sys.__stdout__ is None or stdout is not sys.__stdout__:
            yield stdout
            return
        # TorchScript and C++ print straight to descriptor 1.
        stdout.flush()
        with open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as results:
            os.dup2(2, 1)
            yield results


class _MaskedTracebacks(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record), homes=False)


@contextmanager
def show_tracebacks(wanted: bool) -> Iterator[None]:
    """Code that turns an exception into a message logs it at debug level, for `--verbose`."""
    log, handler = logging.getLogger("modinspect"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_MaskedTracebacks())
    log.propagate = False
    log.setLevel(logging.DEBUG if wanted else logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
