"""Any report as one HTML file that fetches nothing."""

from base64 import b64encode
from hashlib import sha256
from html import escape
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from modinspect.render import Display
from modinspect.render.html.content import change_sheet, model_sheet
from modinspect.report.changes import DiffReport
from modinspect.report.model import Report
from modinspect.tensors.summary import with_subtrees
from modinspect.text import printable

# Joined, in this order, into the page's one script.
_SCRIPTS = ("text", "forest", "tree", "chart", "details", "table", "explorer", "main")


def render(report: Report | DiffReport, display: Display) -> str:
    if isinstance(report, DiffReport):
        sheets = [change_sheet(report)]
    else:
        sheets = [model_sheet(with_subtrees(model), report.command) for model in report.models]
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
        command=report.command,
        sheets=sheets,
        style=Markup(_read("report.css")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def embed(page: str) -> str:
    """The page in a frame, so that its styles and script and a notebook's never meet."""
    return (
        f'<iframe sandbox="allow-scripts" title="modinspect report" srcdoc="{escape(page)}" '
        'style="width:100%;height:760px;border:0;resize:vertical"></iframe>'
    )


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
