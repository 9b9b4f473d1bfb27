"""Results go to standard output or a file; everything else goes to standard error."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct
from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.jobs.ranks import launch
from modinspect.jobs.writing import write_atomically
from modinspect.render import Display, render
from modinspect.report.printable import Printable
from modinspect.subject import Subject
from modinspect.text import printable_lines


class Output(Struct, frozen=True, kw_only=True):
    stdout: TextIO
    format: str
    path: Path | None
    display: Display

    def refuse_to_overwrite(
        self, subjects: Iterable[Subject], others: Iterable[Path | None] = ()
    ) -> None:
        """Call before the work: `-o` must name nothing that the command reads."""
        if self.path is None or not self.path.is_file():
            return
        for other in set(others):
            if other is not None and other.exists() and self.path.samefile(other):
                raise InspectError(f"-o {self.path} would overwrite {other}. Choose another file.")
        for target, options in ((subject.name, subject.options) for subject in subjects):
            for spec in filter(None, (target, options.model, options.input_file, *options.imports)):
                for source in {Path(spec), Path(spec.rpartition(":")[0] or spec)}:
                    if any(map(self.path.samefile, _model_files(source.expanduser()))):
                        raise InspectError(
                            f"-o {self.path} would overwrite {spec}. Choose another file."
                        )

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
        for error in () if advice_first else errors:
            complain(error)

    def write(self, text: str) -> None:
        if launch.is_silent():
            return
        if self.path is not None:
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
    return None if str(typed) in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1") else typed


_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".py", ".index.json")


def _model_files(source: Path) -> list[Path]:
    """The file with the shards and config that may go with it, or a folder's model files."""
    if not source.exists():
        return []
    folder = source if source.is_dir() else source.parent
    return [source] + [
        file
        for file in folder.iterdir()
        if file.is_file()
        and (file.name in ("config.json", ".metadata") or file.name.endswith(_MODEL_SUFFIXES))
    ]


def complain(message: str, label: str = "error") -> None:
    if not launch.is_silent() and sys.stderr is not None:
        with suppress(OSError, ValueError):  # the exit code still tells
            print(f"{label}: " + "\n".join(printable_lines(message)), file=sys.stderr)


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


@contextmanager
def show_tracebacks(wanted: bool) -> Iterator[None]:
    """Code that turns an exception into a message logs it at debug level, for `--verbose`."""
    log, handler = logging.getLogger("modinspect"), logging.StreamHandler(sys.stderr)
    log.propagate = False
    log.setLevel(logging.DEBUG if wanted else logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
