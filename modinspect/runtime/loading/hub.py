"""Hugging Face folders and repositories: transformers, timm and PEFT."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch import nn

from modinspect import formats
from modinspect.errors import InspectError, describe
from modinspect.options import Options
from modinspect.report.inventory import Inventory, Mismatch
from modinspect.runtime.fake import build_without_weights
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.memory import require_room
from modinspect.runtime.loading.weights import load_weights
from modinspect.sharing import Census

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_EXTRAS = {"transformers": "hf", "huggingface_hub": "hf", "timm": "timm", "peft": "peft"}
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")


def describes_model(folder: Path) -> bool:
    if (folder / _ADAPTER_CONFIG).is_file():
        return True
    if not (folder / _CONFIG).is_file():
        return False
    return not {"model_type", "architecture", "architectures"}.isdisjoint(_read(folder / _CONFIG))


def load_from_hub(repo: str, options: Options) -> Loaded:
    hub = _library("huggingface_hub")
    code = ["*.py"] if options.trust else []
    try:
        with _quiet_unless_terminal(hub.utils, "disable_progress_bars", "enable_progress_bars"):
            wanted = [_CONFIG, _ADAPTER_CONFIG, *code]
            folder = Path(hub.snapshot_download(repo, allow_patterns=wanted))
            if not describes_model(folder):
                raise InspectError(f"hf:{repo} has no config.json for transformers or timm.")
            if not options.fake:
                _require_room_for(folder, options)
                for weights in ("*model*.safetensors*", "*model*.bin*"):
                    hub.snapshot_download(repo, allow_patterns=weights, ignore_patterns=_OTHERS)
                    if any(folder.glob(weights)):
                        break
    except InspectError:
        raise
    except Exception as error:
        raise InspectError(f"Cannot download hf:{repo}: {describe(error)}") from error
    return load_folder(folder, options)


_OTHERS = ["*/*", "openvino*", "*.fp16.*", "*.fp32*", "ggml*"]


def load_folder(folder: Path, options: Options) -> Loaded:
    if (folder / _ADAPTER_CONFIG).is_file():
        return _with_adapter(folder, options)
    if options.fake:
        return _built(folder, options)
    stored = formats.read_inventory(folder, options.key)
    require_room(Census(stored.entries).totals().bytes)
    if _is_timm(folder):
        return load_weights(_built(folder, options), folder, stored, options)
    with _transformers() as transformers, _failing_as(f"transformers could not load {folder}"):
        cls, config = _class_and_config(transformers, folder, options)
        model, fit = cls.from_pretrained(
            folder,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=options.trust,
        )
    return Loaded(
        module=model, format="huggingface", stored=stored, mismatch=_fit(model, stored, fit)
    )


def load_beside_config(path: Path, stored: Inventory, options: Options) -> Loaded:
    usual = next((name for name in _USUAL_NAMES if (path.parent / name).is_file()), None)
    if path.name == usual or path.name.endswith(".index.json") or path.stem == "adapter_model":
        return load_folder(path.parent, options)
    return load_weights(_built(path.parent, options), path, stored, options)


def _built(folder: Path, options: Options) -> Loaded:
    """The model that the config describes, with fresh weights or, under --fake, none."""

    def build() -> nn.Module:
        if _is_timm(folder):
            model = _library("timm").create_model(f"local-dir:{folder}", **options.init)
        else:
            with _transformers() as transformers:
                cls, config = _class_and_config(transformers, folder, options)
                if hasattr(cls, "from_config"):
                    model = cls.from_config(config, trust_remote_code=options.trust)
                else:
                    model = cls(config).to(config.dtype)
        return model.eval()  # type: ignore[no-any-return]

    with _failing_as(f"Could not build the model in {folder / _CONFIG}"):
        model = build_without_weights(build) if options.fake else build()
    return Loaded(module=model, format="huggingface")


def _class_and_config(transformers: Any, folder: Path, options: Options) -> tuple[Any, Any]:
    raw = _read(folder / _CONFIG)
    architecture = next(iter(raw.get("architectures") or ()), "")
    stock = getattr(transformers, architecture, None)
    if not (isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)):
        stock = None
    remote = {} if stock and not options.trust else raw.get("auto_map") or {}
    if (remote or _names_a_kernel(raw)) and not options.trust:
        found = ", ".join(map(str, remote.values())) or "a kernel from the Hub"
        raise InspectError(
            f"{folder / _CONFIG} asks to run its own code ({found}). If you trust it, add --trust."
        )
    config = transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=options.trust, **options.init
    )
    autos = [name for name, code in remote.items() if name.startswith("AutoModel")]
    matching = [name for name in autos if str(remote[name]).endswith(f".{architecture}")]
    if autos:
        return getattr(transformers, (matching or autos)[0]), config
    if architecture and stock is None:
        raise InspectError(f"transformers {transformers.__version__} has no {architecture}.")
    return stock or transformers.AutoModel, config


def _names_a_kernel(config: Any) -> bool:
    """An implementation such as `org/repo` makes transformers download code and run it."""
    return isinstance(config, dict) and any(
        "/" in str(value) if "implementation" in key else _names_a_kernel(value)
        for key, value in config.items()
    )


def _with_adapter(folder: Path, options: Options) -> Loaded:
    peft = _library("peft")
    base = str(_read(folder / _ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if not base or (Path(base) / _ADAPTER_CONFIG).exists():
        raise InspectError(f"{folder / _ADAPTER_CONFIG} names no base model to put the adapter on.")
    loaded = (
        load_folder(Path(base), options) if Path(base).is_dir() else load_from_hub(base, options)
    )
    with _transformers(), _failing_as(f"PEFT could not load {folder}"):
        config = peft.PeftConfig.from_pretrained(folder)
        config.inference_mode = False
        if options.fake:
            model = peft.get_peft_model(loaded.module, config)
        else:
            model = peft.PeftModel.from_pretrained(loaded.module, folder, is_trainable=True)
    return replace(loaded, module=model.eval(), stored=None, mismatch=None)


def _fit(model: nn.Module, stored: Inventory, fit: dict[str, Any]) -> Mismatch:
    held = model.state_dict(keep_vars=True)
    base = f"{getattr(model, 'base_model_prefix', '')}."
    unexpected = sorted(fit["unexpected_keys"])
    absent = [
        entry
        for entry in stored.entries
        if not entry.alias_of
        and held.keys().isdisjoint((entry.name, base + entry.name, entry.name.removeprefix(base)))
    ]
    # transformers renames and fuses some keys. Only those that it says it drops are unused.
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    dropped = re.compile("|".join([*patterns, r"position_ids$", r"rotary_emb\.inv_freq$"]))
    return Mismatch(
        missing=tuple(sorted(fit["missing_keys"])),
        unexpected=tuple(unexpected),
        misshapen=tuple((n, tuple(a), tuple(b)) for n, a, b in sorted(fit["mismatched_keys"])),
        ignored=tuple(
            e.name for e in absent if e.name not in unexpected and dropped.search(e.name)
        ),
    )


def _require_room_for(folder: Path, options: Options) -> None:
    """Before a download, the size is known only from the config."""
    if (folder / _CONFIG).is_file() and "quantization_config" not in _read(folder / _CONFIG):
        inventory = _built(folder, replace(options, fake=True)).inventory()
        require_room(Census(inventory.entries).totals().bytes)


def _is_timm(folder: Path) -> bool:
    config = _read(folder / _CONFIG)
    return "architecture" in config and "model_type" not in config


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InspectError(f"{path} is not valid JSON: {error}.") from error
    return config if isinstance(config, dict) else {}


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InspectError(
            f"This model needs {name}, which cannot be imported ({error}).\n"
            f"Install it with `pip install {name}`, or with modinspect's [{_EXTRAS[name]}] extra."
        ) from error


@contextmanager
def _transformers() -> Iterator[Any]:
    """The library, without its own report on loading: ours covers that."""
    transformers = _library("transformers")
    log = transformers.utils.logging
    verbosity = log.get_verbosity()
    log.set_verbosity_error()
    try:
        with _quiet_unless_terminal(log, "disable_progress_bar", "enable_progress_bar"):
            yield transformers
    finally:
        log.set_verbosity(verbosity)


@contextmanager
def _quiet_unless_terminal(library: Any, disable: str, enable: str) -> Iterator[None]:
    if sys.stderr.isatty():
        yield
        return
    getattr(library, disable)()
    try:
        yield
    finally:
        getattr(library, enable)()


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except InspectError:
        raise
    except Exception as error:
        raise InspectError(f"{what}: {describe(error)}") from error
