"""Hugging Face folders and repositories: transformers, timm and PEFT."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch import nn

from modinspect import formats
from modinspect.errors import InspectError, Refused
from modinspect.formats.hub_folder import (
    ADAPTER_CONFIG,
    CONFIG,
    describes_model,
    is_timm,
    read_config,
)
from modinspect.report.inventory import Inventory, Mismatch
from modinspect.runtime.loading.libraries import failing_as, fetch, library, quiet_transformers
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.memory import require_room
from modinspect.runtime.loading.pickles import refuse_dangerous
from modinspect.runtime.loading.weights import load_weights
from modinspect.runtime.model.fake import build_without_weights
from modinspect.settings.options import Options
from modinspect.tensors.sharing import Census
from modinspect.text import some

_OTHER_VARIANTS = ["*/*", "openvino*", "*.fp16.*", "*.fp32*", "ggml*"]
# Published weights often lack a tensor or two that only training uses.
_TOLERATED_SHARE_MISSING = 0.02
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")


def download(repo: str, options: Options) -> Path:
    """The repository's folder in the cache, with only the files that are needed."""
    folder = fetch(repo, [CONFIG, ADAPTER_CONFIG, *(["*.py"] if options.trust else [])])
    if not describes_model(folder):
        raise InspectError(f"hf:{repo} has no config.json for transformers or timm.")
    if not options.fake:
        _require_room_for(folder, options)
        for weights in ("*model*.safetensors*", "*model*.bin*"):
            fetch(repo, [weights], without=_OTHER_VARIANTS)
            if any(folder.glob(weights)):
                break
    return folder


def load_folder(folder: Path, options: Options) -> Loaded:
    if (folder / ADAPTER_CONFIG).is_file():
        return _with_adapter(folder, options)
    if options.fake:
        return _built(folder, options)
    stored = formats.read_inventory(folder, options.key)
    refuse_dangerous(folder, stored, options)
    require_room(Census(stored.entries).totals().bytes)
    if is_timm(folder):
        return load_weights(_built(folder, options), folder, stored, options)
    with quiet_transformers() as transformers, failing_as(f"transformers could not load {folder}"):
        cls, config = _class_and_config(transformers, folder, options)
        model, fit = cls.from_pretrained(
            folder,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=options.trust,
        )
    mismatch, notes = _fit(model, stored, fit), []
    tolerated = _TOLERATED_SHARE_MISSING * len(stored.entries)
    if not mismatch.misshapen and len(mismatch.missing) <= tolerated:
        # The heads of other tasks, such as BERT's pooler, are no fault.
        if mismatch.missing:
            notes.append(f"Not in the file, so freshly initialised: {some(mismatch.missing)}.")
        mismatch = Mismatch(ignored=mismatch.unexpected + mismatch.ignored)
    return Loaded(
        module=model, format="huggingface", stored=stored, mismatch=mismatch, notes=tuple(notes)
    )


def load_beside_config(path: Path, stored: Inventory, options: Options) -> Loaded:
    usual = next((name for name in _USUAL_NAMES if (path.parent / name).is_file()), None)
    if path.name == usual or path.name.endswith(".index.json") or path.stem == "adapter_model":
        return load_folder(path.parent, options)
    return load_weights(_built(path.parent, options), path, stored, options)


def _built(folder: Path, options: Options) -> Loaded:
    """The model that the config describes, with fresh weights or, under --fake, none."""

    def build() -> nn.Module:
        if is_timm(folder):
            model = library("timm").create_model(f"local-dir:{folder}", **options.init)
        else:
            with quiet_transformers() as transformers:
                cls, config = _class_and_config(transformers, folder, options)
                if hasattr(cls, "from_config"):
                    model = cls.from_config(config, trust_remote_code=options.trust)
                else:
                    model = cls(config).to(config.dtype)
        return model.eval()  # type: ignore[no-any-return]

    with failing_as(f"Could not build the model in {folder / CONFIG}"):
        model = build_without_weights(build) if options.fake else build()
    return Loaded(module=model, format="huggingface")


def _class_and_config(transformers: Any, folder: Path, options: Options) -> tuple[Any, Any]:
    raw = read_config(folder / CONFIG)
    architecture = next(iter(raw.get("architectures") or ()), "")
    stock = getattr(transformers, architecture, None)
    if not (isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)):
        stock = None
    remote = {} if stock and not options.trust else raw.get("auto_map") or {}
    if (remote or _names_a_kernel(raw)) and not options.trust:
        found = ", ".join(map(str, remote.values())) or "a kernel from the Hub"
        raise Refused(
            f"{folder / CONFIG} asks to run its own code ({found}). If you trust it, add --trust."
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
    peft = library("peft")
    base = str(read_config(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if not base or (Path(base) / ADAPTER_CONFIG).exists():
        raise InspectError(f"{folder / ADAPTER_CONFIG} names no base model to put the adapter on.")
    loaded = load_folder(Path(base) if Path(base).is_dir() else download(base, options), options)
    with quiet_transformers(), failing_as(f"PEFT could not load {folder}"):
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
    if (folder / CONFIG).is_file() and "quantization_config" not in read_config(folder / CONFIG):
        inventory = _built(folder, replace(options, fake=True)).inventory()
        require_room(Census(inventory.entries).totals().bytes)
