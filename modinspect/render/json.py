"""The report's records, as they are."""

import json

import msgspec

from modinspect.render import Display
from modinspect.report.printable import Printable


def render(report: Printable, display: Display) -> str:
    try:
        return msgspec.json.format(msgspec.json.encode(report), indent=2).decode() + "\n"
    except UnicodeEncodeError:
        # A name with a lone surrogate, which only an escape can hold.
        return json.dumps(msgspec.to_builtins(report), indent=2) + "\n"
