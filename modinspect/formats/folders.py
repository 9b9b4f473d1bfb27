"""Which file of a folder holds the model, and which other files there hold weights."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from modinspect.errors import InspectError
from modinspect.formats.detect import LFS_POINTER, format_of
from modinspect.formats.limits import BadFile
from modinspect.formats.source import Source
from modinspect.text import some

# Ranks that save without collectives each write their own.
DCP_NAMES = (".metadata", "__0.metadata")
# In the order in which their libraries look for them.
USUAL_NAMES = (
    *DCP_NAMES,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# The `fp16` of model.fp16.safetensors, and of model.safetensors.index.fp16.json.
VARIANT = re.compile(r"\.(?!index|safetensors|bin)\w+(?=\.(safetensors|bin|json)$)")
# diffusers and sentence-transformers keep each of their models in a folder of its own.
_LISTS_OF_COMPONENTS = ("model_index.json", "modular_model_index.json", "modules.json")
_NAMES_A_CLASS = re.compile(rb'"(_class_name|architectures)"')
SHARD = re.compile(r"-\d+-of-(\d+)\.")
RANK_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
# A file with such a name is reported if it is damaged, and not passed over.
_MODEL_NAME = re.compile(
    r".*\.(pt2?|pth|ckpt|safetensors|torchscript|(pth?|ckpt)\.tar)"
    r"|((diffusion_)?pytorch_|adapter_)?model([-._][\w.-]*)?\.bin",
    re.IGNORECASE,
)
# How a torch.save zip and a safetensors file begin, even when they are cut short.
_MODEL_START = re.compile(rb'(?s)PK\x03\x04.*/data\.pkl|....\0\0\0\0\{".*"(dtype|__metadata__)"')
_MAY_BE_MODEL = ("", ".bin", ".pkl", ".pickle", ".tar", ".ts", ".jit", ".ptl", ".th", ".model")
# What the transformers Trainer, Accelerate and DeepSpeed save beside a model.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args)(_\d+)?\.\w+"
    r"|.*_(model|optim)_states\.pt"
)
# The text of a failed download, such as `Not Found`, is none of these.
_PATH_LINE = re.compile(
    r"|#.*|import[ \t].*|(\.{0,2}/|\w:\\)[^<>\0]*|[a-z_.][\w.-]*([/\\][\w.-]*)*"
)
NO_MODELS_INSIDE = re.compile(r"\..*|__pycache__|site-packages|node_modules")


def usual_files(folder: Path) -> list[Path]:
    return [folder / name for name in USUAL_NAMES if (folder / name).is_file()]


def has_components(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _LISTS_OF_COMPONENTS)


def components(folder: Path) -> list[Path]:
    if not has_components(folder):
        return [folder]
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")
    found = [path for path in (folder, *inner) if _is_component(path)]
    if folder not in found:  # otherwise the rest are read as the neighbours of its model
        rest = weight_files(folder, found)
        found += [path for path in rest if _is_index(path) or not SHARD.search(path.name)]
    return found or [folder]


def _is_component(folder: Path) -> bool:
    """It has weights, or a config that calls for them, which a pooling layer's does not."""
    config = folder / "config.json"
    if first_usual(os.listdir(folder)):
        return True
    return config.is_file() and bool(_NAMES_A_CLASS.search(config.read_bytes()))


def first_usual(names: Iterable[str]) -> str | None:
    """The name that a library would load. A variant comes after every plain name."""
    plain = {name: VARIANT.sub("", name) for name in sorted(names)}
    usual = (name for name in plain if plain[name] in USUAL_NAMES)
    return min(usual, key=lambda n: (n != plain[n], USUAL_NAMES.index(plain[n])), default=None)


def weights_in(folder: Path) -> Path | None:
    """The file that holds the folder's model. None if there is only a config.json."""
    if usual := usual_files(folder):
        return usual[0]
    files = sorted(file for file in folder.iterdir() if not file.is_dir())
    if any(file.suffix == ".distcp" for file in files):
        raise BadFile("has the shards of a distributed checkpoint, but its .metadata is missing.")
    if ranks := [file for file in files if RANK_SHARD.fullmatch(file.name)]:
        return ranks[0]
    if variant := first_usual(file.name for file in files):
        return folder / variant
    models = [file for file in files if is_model_file(file)]
    models = [file for file in models if not is_training_state(file)] or models
    if indexes := [file for file in files if _is_index(file)]:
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


def weight_files(folder: Path, leave_out: Collection[Path] = ()) -> Iterator[Path]:
    """Every file of weights in and under a folder. An index or `.metadata` precedes its shards."""
    seen = {path.resolve() for path in leave_out if path != folder}
    for parent, inner, names in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent)
        if here.resolve() in seen or "pyvenv.cfg" in names:
            inner.clear()
            continue
        seen.add(here.resolve())
        inner[:] = sorted(name for name in inner if not NO_MODELS_INSIDE.fullmatch(name))
        files = [here / name for name in sorted(names)]
        if any(file.suffix == ".distcp" for file in files):
            yield here / next((name for name in DCP_NAMES if name in names), DCP_NAMES[0])
        yield from filter(_is_index, files)
        yield from filter(is_weights, files)


def is_weights(file: Path) -> bool:
    """Like `is_model_file`, but opens no file with an unlikely name: a folder may hold millions."""
    likely = file.suffix in _MAY_BE_MODEL or _MODEL_NAME.fullmatch(file.name)
    return bool(likely) and is_model_file(file)


def _raise(error: OSError) -> None:
    raise error


def _is_index(path: Path) -> bool:
    """Flax and TensorFlow write indexes of their own."""
    ours = re.search(r"(?<!\.msgpack)(?<!\.h5)\.index(\.\w+)?\.json$", path.name)
    return bool(ours) and path.name[0] != "."


def is_model_file(path: Path) -> bool:
    """Whether it is one, or by its name or its first bytes was meant to be.

    An index is left to its folder, and a plain pickle is seldom a model.
    """
    if path.name.startswith("."):
        return False
    if _MODEL_NAME.fullmatch(path.name):
        return not is_python_path_file(path)
    try:
        source = Source(path)
        head = source.span.head(512)
        if _MODEL_START.match(head) or (path.suffix == ".bin" and head.startswith(LFS_POINTER)):
            return not path.name.startswith("openvino_")
        return format_of(source) not in ("pickle", "sharded", "dcp")
    except (InspectError, OSError):
        return False


def is_python_path_file(path: Path) -> bool:
    """Python's own `.pth`, whose lines are folders, imports or comments."""
    try:
        is_small = path.suffix == ".pth" and path.is_file() and path.stat().st_size < 100_000
        lines = path.read_text("utf-8-sig").strip().splitlines() if is_small else []
    except (OSError, UnicodeError):
        return False
    return bool(lines) and all(_PATH_LINE.fullmatch(line.rstrip()) for line in lines)


def is_training_state(path: Path) -> bool:
    return bool(_TRAINING_STATE.fullmatch(path.name))
