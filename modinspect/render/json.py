"""The report's records, as they are."""

import msgspec

from modinspect.render import Display
from modinspect.report.printable import Printable


def render(report: Printable, display: Display) -> str:
    return msgspec.json.format(msgspec.json.encode(report), indent=2).decode() + "\n"
