"""How every report shows itself: as JSON, as text, in Rich and in a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from modinspect import report

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult

SCHEMA = 1


class Printable(Struct, frozen=True, kw_only=True):
    command: ClassVar[str]
    schema: int = SCHEMA

    def to_json(self) -> str:
        """The text that `--format json` prints."""
        return report.printer(self, "json")

    def __repr__(self) -> str:
        """One line, since a prompt, a debugger and pytest all show it. `print` shows the report."""
        return f"<{type(self).__name__}: {self._gist()}>"

    def _gist(self) -> str:
        return self.command

    def __str__(self) -> str:
        return report.printer(self, "text").rstrip("\n")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        from rich.text import Text

        text = report.printer(self, "text", width=options.max_width, color=True)
        yield Text.from_ansi(text.rstrip("\n"), overflow="fold")

    def _repr_html_(self) -> str:
        """The page in a frame, so that its styles and script and a notebook's never meet."""
        from html import escape

        page = escape(report.printer(self, "html"))
        return (
            f'<iframe sandbox="allow-scripts" title="modinspect report" srcdoc="{page}" '
            'style="width:100%;height:760px;border:0;resize:vertical"></iframe>'
        )
