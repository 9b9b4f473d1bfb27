"""The tie between embedding and head that a `config.json` beside the weights declares."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from modinspect.formats.safetensors import alias
from modinspect.report.inventory import Entry, Inventory

_MAX_CONFIG_BYTES = 10_000_000

# The input embedding's module -> the head that transformers ties to it.
_HEADS = {
    "model.embed_tokens": "lm_head",
    "model.language_model.embed_tokens": "lm_head",
    "language_model.model.embed_tokens": "language_model.lm_head",
    "transformer.wte": "lm_head",
    "transformer.word_embeddings": "lm_head",
    "shared": "lm_head",
    "model.shared": "lm_head",
    "backbone.embeddings": "lm_head",
    "bert.embeddings.word_embeddings": "cls.predictions.decoder",
    "roberta.embeddings.word_embeddings": "lm_head.decoder",
    "distilbert.embeddings.word_embeddings": "vocab_projector",
}
# The head that goes with `model.decoder.embed_tokens` depends on the model's type.
_DECODER_HEADS = {"opt": "lm_head", "whisper": "proj_out", "moonshine": "proj_out"}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def with_declared_tie(inventory: Inventory, folder: Path) -> Inventory:
    path = folder / "config.json"
    if inventory.modules or not path.is_file():
        return inventory
    config = _read_config(path)
    if config is None:
        note = "The config.json beside it cannot be read, so any tie that it declares is not shown."
        return replace(inventory, notes=(*inventory.notes, note))

    entries = {entry.name: entry for entry in inventory.entries}
    heads = _HEADS
    if head := _DECODER_HEADS.get(str(config.get("model_type"))):
        heads = {"model.decoder.embed_tokens": head}
    module = next((name for name in heads if f"{name}.weight" in entries), None)
    if module is None:
        return inventory
    embedding = entries[f"{module}.weight"]
    head = f"{heads[module]}.weight"
    tied = config.get("tie_word_embeddings")
    if tied is None and isinstance(text := config.get("text_config"), dict):
        tied = text.get("tie_word_embeddings")

    dropped = head not in entries and _has_head(config, embedding, entries)
    if tied is None and dropped:
        note = (
            f"{head} is not stored, and config.json does not say whether it is tied to "
            f"{embedding.name}. --load builds the model and tells."
        )
        return replace(inventory, notes=(*inventory.notes, note))
    if tied is not True or not (dropped or head in entries):
        return inventory
    tie = (embedding.alias_of or embedding.name, head)
    return replace(
        inventory,
        entries=(*inventory.entries, alias(entries[tie[0]], head))
        if dropped
        else inventory.entries,
        declared_ties=tuple(dict.fromkeys((*inventory.declared_ties, tie))),
    )


def _read_config(path: Path) -> dict[str, Any] | None:
    """With the standard library, since transformers writes NaN and Infinity."""
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def _has_head(config: dict[str, Any], embedding: Entry, entries: dict[str, Entry]) -> bool:
    """A base model or a classifier has the same config and the same embedding, and no head."""
    match config.get("architectures"):
        case [str(architecture), *_]:
            masked = architecture.endswith("ForMaskedLM") and "bert." in embedding.name
            return masked or architecture.endswith(_GENERATORS)
    base = embedding.name.partition(".")[0] + "."
    return all(name.startswith(base) for name in entries)
