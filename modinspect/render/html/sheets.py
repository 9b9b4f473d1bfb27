"""The parts of the page that are written out, and need no script."""

from typing import Any, Literal

from msgspec import Struct

from modinspect.render.view import Tag, Tone
from modinspect.report.findings import Finding


class Figure(Struct, frozen=True):
    """One number of the headline."""

    label: str
    value: str
    detail: str = ""
    tone: Tone = ""


class ShownFinding(Struct, frozen=True):
    """With its line of source. Its subjects lead to the trees on that `sheet`."""

    finding: Finding
    code: str
    sheet: int
    model: str = ""  # where the sheet that shows it is not that model's


class Sheet(Struct, frozen=True, kw_only=True):
    """One model, one comparison, or a training. `data` is for the script."""

    title: str
    figures: list[Figure]
    data: dict[str, Any]
    kind: Literal["model", "unread", "diff", "run"]
    facts: list[str] = []
    notes: tuple[str, ...] = ()
    reach: list[tuple[str, str]] = []  # of a run
    headlines: tuple[str, ...] = ()
    verdict: Tag | None = None
    error: str | None = None
    guess: str | None = None
    findings: list[ShownFinding] = []
    skipped: dict[str, list[str]] = {}  # rules, by reason
