"""The models in the current folder, for a command that was given no target."""

from pathlib import Path

from modinspect.errors import InspectError
from modinspect.formats import identify, looks_like_model, weights_file

# A damaged file with one of these endings is reported, not passed over.
_MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors")


def models_here() -> list[str]:
    if _folder_is_one_model():
        return ["."]
    files = sorted(p for p in Path().iterdir() if p.is_file() and not p.name.startswith("."))
    return [p.name for p in files if p.suffix.lower() in _MODEL_SUFFIXES or looks_like_model(p)]


def _folder_is_one_model() -> bool:
    """A Hugging Face folder, shards or a distributed checkpoint."""
    try:
        weights_file(Path())
        return identify(Path()) in ("huggingface", "sharded", "dcp")
    except InspectError:
        return False
