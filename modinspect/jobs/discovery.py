"""Which models a command works on: those named, else those configured, else those found here."""

from pathlib import Path

from modinspect.errors import InspectError
from modinspect.formats import identify, looks_like_model, weights_file
from modinspect.options import Options

# A damaged file with one of these endings is reported, not passed over.
_MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors")


def resolve_targets(targets: list[str], options: Options) -> list[tuple[str, Options]]:
    if targets:
        return [(target, options) for target in dict.fromkeys(targets)]

    from modinspect.config import load_config

    if models := load_config().models:
        return [(model.target, model.overridden_by(options)) for model in models]
    if found := _models_here():
        return [(target, options) for target in found]
    raise InspectError(
        "No target was given, and there is no model file in this folder.\n"
        "Name one, such as model.pt or model.py:Net, or list them as `models` "
        "under [tool.modinspect] in pyproject.toml."
    )


def _models_here() -> list[str]:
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
