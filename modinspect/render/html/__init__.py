"""Any report as one HTML file that fetches nothing."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from msgspec.structs import replace

from modinspect.render import Display
from modinspect.render.html.diff_sheet import diff_sheet, diff_verdict
from modinspect.render.html.model_sheet import model_sheet
from modinspect.render.html.run_sheet import run_sheet
from modinspect.render.html.sheets import Sheet
from modinspect.render.lint_facts import verdict
from modinspect.render.run_facts import ROUTINE, reach
from modinspect.render.view import Tag, Tone
from modinspect.report.changes import DiffReport
from modinspect.report.loop import RunReport
from modinspect.report.model import LintReport, Report
from modinspect.tensors.summary import with_subtrees
from modinspect.text import printable

# Joined, in this order, into the page's one script.
_SCRIPTS = (
    *("text", "forest", "tree", "metrics", "chart", "plot"),
    *("details", "table", "tensors", "explorer", "diff", "run", "main"),
)
_WORST_FIRST: tuple[Tone, ...] = ("error", "warning", "note", "", "clean")


def render(report: Report | DiffReport, display: Display) -> str:
    if isinstance(report, DiffReport):
        return _page(report.command, [diff_sheet(report)], diff_verdict(report))
    judged = isinstance(report, LintReport | RunReport)
    sheets = [
        model_sheet(with_subtrees(model), at, judged=judged)
        for at, model in enumerate(report.models)
    ]
    tones = [sheet.verdict.tone for sheet in sheets if sheet.verdict]
    whole = Tag(verdict(report), min(tones, key=_WORST_FIRST.index)) if tones else None
    if isinstance(report, RunReport) and (reach(report) or any(m.totals for m in report.models)):
        sheets = [
            run_sheet(report),
            *(replace(s, findings=[], skipped={}, notes=()) for s in sheets),
        ]
    return _page(report.command, sheets, whole)


def _page(command: str, sheets: list[Sheet], whole: Tag | None) -> str:
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    jinja = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return jinja.from_string(_read("report.html")).render(
        command=command,
        verdict=whole,
        sheets=sheets,
        routine=ROUTINE,
        style=Markup(_read("report.css")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
