"""Builds transformers' model classes without weights, and notes the ties that they declare."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

_FLAG = "tie_word_embeddings"


def names() -> Iterator[str]:
    """The classes that declare a tie, or may hold a model that does, or generate text."""
    for name, module in sorted(transformers._class_to_module.items()):
        if ".modeling_" not in module or "PreTrained" in name or not name[0].isupper():
            continue
        source = Path(transformers.__file__).parent / f"{module.replace('.', '/')}.py"
        text = source.read_text() if source.exists() else ""
        if "_tied_weights_keys" in text or "GenerationMixin" in text:
            yield name


def described(name: str, cache: Path | None = None) -> dict[str, Any] | None:
    """None for what is no model, or needs a library that is not installed."""
    file = cache and cache / f"transformers-{name}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    with warnings.catch_warnings(action="ignore"):
        try:
            found = _describe(getattr(transformers, name))
        except Exception as error:
            print(f"{name} has no config: {error!r:.120}", flush=True)
            found = None
    if file:
        file.write_text(json.dumps(found))
    return found


def _describe(cls: Any) -> dict[str, Any] | None:
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        return None
    config = cls.config_class()
    facts = {
        "model_type": config.model_type,
        "default": bool(getattr(config, _FLAG, False)),
        "forced": bool(getattr(cls.config_class(**{_FLAG: False}), _FLAG, False))
        and not config.sub_configs,
    }
    for each in (config, config.get_text_config()):
        setattr(each, _FLAG, True)
    try:
        with torch.device("meta"):
            model = cls(config)
    except Exception as error:
        # Its default config is incomplete, so only what the class itself states is known.
        print(f"{cls.__name__} does not build: {error!r:.120}", flush=True)
        return facts | {"ties": dict(cls._tied_weights_keys or {}), "saved_as": {}, "built": False}
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tensors = model.state_dict()
    ties = {target: source for target, source in ties.items() if {target, source} <= tensors.keys()}
    # transformers renames some keys on loading, and saves them under their old names.
    saved_as = {
        name: next(iter(revert_weight_conversion(model, {name: tensors[name]})))
        for name in {*ties, *ties.values()}
    }
    return facts | {"ties": ties, "saved_as": saved_as, "built": True}
