"""Opening a `torch.export` archive on another device: torch's loader has no `map_location`."""

import io
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

import torch

_DEVICE = re.compile(r'(device": ?)(\{"type": ?"(\w+)", ?"index": ?(\w+)\})')


@contextmanager
def opened_on(path: Path, device: torch.device) -> Iterator[IO[bytes]]:
    """The archive or, if it names another device, a temporary copy that names this one."""
    device = torch.empty(0, device=device).device  # with its index
    with zipfile.ZipFile(path) as archive:
        texts = {n: archive.read(n).decode() for n in archive.namelist() if n.endswith(".json")}
        named = {match[3] for text in texts.values() for match in _DEVICE.finditer(text)}
        # Beside an accelerator, "cpu" was meant.
        moving = named - {"cpu", "meta"} or {"cpu"}
        if moving == {"cpu"} == {device.type}:
            with path.open("rb") as file:
                yield file
            return
        target = json.dumps({"type": device.type, "index": device.index})
        pickled = set(_pickled_records(texts))
        with tempfile.TemporaryFile() as file:
            with zipfile.ZipFile(file, "w") as copy:
                for name in archive.namelist():
                    if name in texts:
                        moved = _DEVICE.sub(
                            lambda m: m[1] + (target if m[3] in moving else m[2]), texts[name]
                        )
                        copy.writestr(name, moved)
                    elif name.endswith(".pt") or name in pickled:
                        copy.writestr(name, _saved_on(archive.read(name), device))
                    else:
                        with (
                            archive.open(name) as old,
                            copy.open(name, "w", force_zip64=True) as new,
                        ):
                            shutil.copyfileobj(old, new)
            file.seek(0)
            yield file


def _pickled_records(texts: dict[str, str]) -> Iterator[str]:
    for name, text in texts.items():
        if name.endswith("_config.json"):
            for held in json.loads(text).get("config", {}).values():
                if held.get("use_pickle") and held.get("tensor_meta"):
                    yield str(PurePosixPath(name).with_name(held["path_name"]))


def _saved_on(record: bytes, device: torch.device) -> bytes:
    """This unpickles, as loading the archive does: the caller has checked for --trust."""
    if not record:
        return record
    moved = io.BytesIO()
    torch.save(torch.load(io.BytesIO(record), device, weights_only=False), moved)
    return moved.getvalue()
