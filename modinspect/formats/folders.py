"""Which file of a folder holds the model."""

import re
from pathlib import Path

from modinspect.errors import InspectError
from modinspect.formats.detect import format_of
from modinspect.formats.limits import BadFile
from modinspect.formats.source import Source
from modinspect.text import some

# In the order in which their libraries look for them.
_USUAL_NAMES = (
    ".metadata",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# diffusers and sentence-transformers keep each of their models in a folder of its own.
_LISTS_OF_COMPONENTS = ("model_index.json", "modular_model_index.json", "modules.json")
SHARD = re.compile(r"-\d+-of-(\d+)\.")


def usual_files(folder: Path) -> list[Path]:
    return [folder / name for name in _USUAL_NAMES if (folder / name).is_file()]


def components(folder: Path) -> list[Path]:
    if not any((folder / name).is_file() for name in _LISTS_OF_COMPONENTS):
        return [folder]
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")
    return [path for path in (folder, *inner) if usual_files(path)] or [folder]


def weights_in(folder: Path) -> Path | None:
    """None for a config.json without weights."""
    if usual := usual_files(folder):
        return usual[0]
    files = sorted(file for file in folder.iterdir() if file.is_file())
    if any(file.suffix == ".distcp" for file in files):
        raise BadFile("has the shards of a distributed checkpoint, but its .metadata is missing.")
    models = [file for file in files if is_model_file(file)]
    if indexes := [file for file in files if file.name.endswith(".index.json")]:
        models = indexes + [file for file in models if not SHARD.search(file.name)]
    elif models and all(SHARD.search(file.name) for file in models):
        raise BadFile("has the shards of a model, but their .index.json is missing.")
    if len(models) > 1:
        raise BadFile(f"holds several models. Give one: {some([file.name for file in models])}.")
    if not models and not (folder / "config.json").is_file():
        folders = sorted(path.name for path in folder.iterdir() if usual_files(path))
        hint = f" These folders in it do: {some(folders)}." if folders else ""
        raise BadFile(f"is a folder that holds no model file.{hint}")
    return models[0] if models else None


def is_model_file(path: Path) -> bool:
    """An index is left to its folder, and a plain pickle is seldom a model."""
    try:
        return format_of(Source(path)) not in ("pickle", "sharded", "dcp")
    except (InspectError, OSError):
        return False
