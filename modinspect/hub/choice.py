"""Which of a repository's files hold the model, as the libraries would choose."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from modinspect.errors import InspectError
from modinspect.formats.folders import SHARD, first_usual, is_training_state
from modinspect.settings.targets import Hub
from modinspect.text import some

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt)(\.index(\.\w+)?\.json)?")
_OTHER_RUNTIMES = ("openvino", "ggml")


def main_file(hub: Hub, names: Collection[str]) -> str:
    """The file of weights, or the index of its shards. `names` are all the repository's files."""
    if hub.path in names:
        return hub.path
    if candidates := _candidates(hub.path, names):
        if len(candidates) > 1:
            targets = [str(Hub(hub.repo, hub.revision, name)) for name in candidates]
            raise InspectError(f"{hub} holds several models. Give one: {some(targets)}.")
        return candidates[0]
    folders = sorted({posixpath.dirname(name) for name in names})
    if hub.path and not any(f"{folder}/".startswith(f"{hub.path}/") for folder in folders):
        problem = f"{Hub(hub.repo, hub.revision)} has no file or folder {hub.path}."
    else:
        problem = f"{hub} holds no PyTorch or safetensors weights."
    others = [str(Hub(hub.repo, hub.revision, f)) for f in folders if _candidates(f, names)]
    raise InspectError(problem + (f" These hold weights: {some(others)}." if others else ""))


def _candidates(folder: str, names: Collection[str]) -> list[str]:
    here = [posixpath.basename(name) for name in names if posixpath.dirname(name) == folder]
    files = sorted(filter(_is_whole_model, here))
    if usual := first_usual(files):
        files = [usual]
    # A repository often has one model twice, under names of its own.
    elif len(files) == 2 and sum(".safetensors" in name for name in files) == 1:
        files = [name for name in files if ".safetensors" in name]
    return [posixpath.join(folder, name) for name in files]


def _is_whole_model(name: str) -> bool:
    is_part = SHARD.search(name) or is_training_state(Path(name))
    return bool(_WEIGHTS.fullmatch(name)) and not is_part and not name.startswith(_OTHER_RUNTIMES)
