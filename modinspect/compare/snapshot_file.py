"""A snapshot on disk: JSON with one tensor, tie or call on each line, so that it diffs well."""

import json
import re
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from modinspect.compare.snapshot import Snapshot
from modinspect.errors import InspectError

SCHEMA = 1
_MARK = re.compile(rb'"modinspect"\s*:\s*"snapshot"')
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{\s*\"")
_REMAKE = "Write it again with `modinspect snapshot TARGET -o FILE`."


def snapshot_text(snapshot: Snapshot) -> str:
    fields = {"modinspect": "snapshot", "schema": SCHEMA} | asdict(snapshot)
    members = (f'  "{key}": {_spread(value)}' for key, value in fields.items())
    return "{\n" + ",\n".join(members) + "\n}\n"


def _spread(value: object) -> str:
    if value and isinstance(value, dict):
        lines, brackets = [f"{_line(key)}: {_line(item)}" for key, item in value.items()], "{}"
    elif value and isinstance(value, tuple):
        lines, brackets = [_line(item) for item in value], "[]"
    else:
        return _line(value)
    return f"{brackets[0]}\n    " + ",\n    ".join(lines) + f"\n  {brackets[1]}"


def _line(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))


def is_snapshot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
        # A formatter may have sorted the keys, so the mark can be anywhere.
        return bool(_JSON_START.match(start) and _MARK.search(start + file.read()))


def read_snapshot(path: Path) -> Snapshot:
    try:
        path.stat()
        if not is_snapshot(path):
            raise InspectError(f"{path} is not a snapshot in UTF-8. {_REMAKE}")
        text = path.read_text(encoding="utf-8-sig")
        if re.search("^<{7}", text, re.MULTILINE):
            raise InspectError(f"{path} has an unresolved merge conflict. {_REMAKE}")
        fields = json.loads(text)
        if (schema := msgspec.convert(fields.get("schema"), int)) > SCHEMA:
            raise InspectError(
                f"{path} was written by a newer modinspect: it has schema {schema}, "
                f"and this version reads up to {SCHEMA}. Upgrade modinspect."
            )
        snapshot = msgspec.convert(fields, Snapshot)
    except FileNotFoundError as error:
        raise InspectError(
            f"{path}: no such snapshot. Make one with `modinspect snapshot TARGET -o {path}`."
        ) from error
    except OSError as error:
        raise InspectError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InspectError(f"{path} is a damaged snapshot: {error}. {_REMAKE}") from error
    return snapshot
