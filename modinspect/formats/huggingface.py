"""The ties that a `config.json` beside the weights declares.

transformers leaves tied names out of the files that it saves. ties.tsv, which tools/index_ties.py
derives from transformers, says which names each of its classes ties.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from modinspect.errors import InspectError
from modinspect.formats.hub_folder import read_config
from modinspect.formats.safetensors import alias
from modinspect.report.inventory import Entry, Inventory

TIES = Path(__file__).with_name("ties.tsv")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
LANGUAGE_MODELS = (*_GENERATORS, "ForMaskedLM")

_FLAG = "tie_word_embeddings"
_MASKS = (".attn.bias", ".attention.bias")
_MAX_CONFIG_BYTES = 10_000_000

Tie = tuple[str, ...]  # the embedding first, and the head last


class _Class(Struct, frozen=True):
    name: str
    model_type: str
    default: str  # of the flag: "tied", "untied", "forced" if it cannot be set, or "unknown"
    ties: tuple[Tie, ...]


def with_declared_tie(inventory: Inventory, folder: Path) -> Inventory:
    path = folder / "config.json"
    if inventory.modules or not path.is_file():
        return inventory
    config = _read_config(path)
    if config is None:
        note = "The config.json beside it cannot be read, so any tie that it declares is not shown."
        return replace(inventory, notes=(*inventory.notes, note))

    entries = {entry.name: entry for entry in inventory.entries}
    inventory = replace(inventory, notes=inventory.notes + _note_on_masks(inventory))
    cls = _class_of(config, entries)
    if cls is None:
        return inventory
    flags = _flags(config, cls)
    ties, aliases, notes = list(inventory.declared_ties), [], []
    for tie in cls.ties:
        stored = [name for name in tie if name in entries]
        kept = entries[entries[stored[0]].alias_of or stored[0]]
        dropped = [name for name in tie if name not in entries]
        if dropped and not flags:
            notes.append(
                f"{dropped[-1]} is not stored, and config.json does not say whether it is tied to "
                f"{kept.name}. --load builds the model and tells."
            )
        # A name that is left out is tied on any flag's word. One that is stored needs them all.
        tied = dropped if any(flags) or cls.default == "forced" else []
        aliases += [alias(kept, name) for name in tied]
        if stored[0] == tie[0] and _ties_what_is_stored(config, cls, flags):
            tied = [name for name in tie[1:] if name in stored or name in tied]
        if tied := [name for name in tied if name != kept.name]:
            ties.append((kept.name, *tied))
    return replace(
        inventory,
        entries=(*inventory.entries, *aliases),
        declared_ties=tuple(dict.fromkeys(ties)),
        notes=(*inventory.notes, *notes),
    )


def _note_on_masks(inventory: Inventory) -> tuple[str, ...]:
    """Older releases saved each layer's causal mask, which a file cannot tell from a weight."""
    masks = [
        (entry.name, entry.shape[-1] ** 2)
        for entry in inventory.entries
        if entry.name.endswith(_MASKS)
        and entry.shape
        and entry.shape == (1, 1, *entry.shape[-1:] * 2)
    ]
    if not masks:
        return ()
    return (
        f"{sum(size for _, size in masks):,} of these elements are no parameters, but attention "
        f"masks that older releases of transformers saved, such as {masks[0][0]}.",
    )


def _flags(config: dict[str, Any], cls: _Class) -> list[bool]:
    """What the config, or else its class, and then its text model say. Older configs omit it."""
    text = config.get("text_config")
    own = config.get(_FLAG, True if cls.default in ("tied", "forced") else None)
    inner = text.get(_FLAG) if isinstance(text, dict) else None
    return [flag is True for flag in (own, inner) if flag is not None]


def _ties_what_is_stored(config: dict[str, Any], cls: _Class, flags: list[bool]) -> bool:
    """From version 5, transformers writes true for every T5, even one with a head of its own."""
    if cls.default == "forced" and re.match(r"[5-9]|\d\d", str(config.get("transformers_version"))):
        is_original = "gated" not in str(config.get("feed_forward_proj"))
        return all(flags) and is_original and config.get("scale_decoder_outputs") is True
    return bool(flags) and all(flags)


def _class_of(config: dict[str, Any], entries: dict[str, Entry]) -> _Class | None:
    """The config's model class, with only those ties of which the file stores a name."""
    match config.get("architectures"):
        case [str(name), *_]:
            known = _classes(re.escape(name))
        case _:
            name, known = "", []
    if not known:
        return _guessed_class(name, config, entries)
    if name.endswith(_GENERATORS):
        known += [_without_base(cls) for cls in known]
    fitting = (cls for cls in known if all(entries.keys() & tie for tie in cls.ties))
    # Some classes have two spellings: their own, and the older one that they are saved in.
    return max(fitting, key=lambda cls: _likeness(cls, entries), default=None)


def _likeness(cls: _Class, entries: dict[str, Entry]) -> int:
    return sum(name in entries for tie in cls.ties for name in tie)


def _without_base(cls: _Class) -> _Class:
    """As in GPT-2's published file, which has `wte.weight` for `transformer.wte.weight`."""
    ties = ((*(name.partition(".")[2] for name in tie[:-1]), tie[-1]) for tie in cls.ties)
    return replace(cls, ties=tuple(ties))


def _guessed_class(name: str, config: dict[str, Any], entries: dict[str, Entry]) -> _Class | None:
    """For code outside transformers: the head that most of its classes tie to that embedding."""
    if name and not name.endswith(LANGUAGE_MODELS):
        return None
    kinds = ("ForMaskedLM",) if name.endswith("ForMaskedLM") else _GENERATORS
    classes = _classes(rf"\w+(?:{'|'.join(kinds if name else LANGUAGE_MODELS)})")
    classes = [cls for cls in classes if cls.model_type == config.get("model_type")] or classes
    pairs = Counter(
        (tie[0], tie[-1])
        for cls in classes
        for tie in cls.ties
        if tie[0] in entries and len(entries[tie[0]].shape or ()) == 2
    )
    if not pairs:
        return None
    embedding, head = max(pairs, key=lambda pair: (pair[1] in entries, pairs[pair]))
    # A base model or a classifier has the same config and the same embedding, and no head.
    base = embedding.partition(".")[0] + "."
    if name or head in entries or all(key.startswith(base) for key in entries):
        # An unnamed T5 is still a T5.
        forced = all(cls.default == "forced" for cls in classes)
        return _Class(name, "", "forced" if forced else "unknown", ((embedding, head),))
    return None


def _classes(pattern: str) -> list[_Class]:
    rows = re.findall(rf"\n({pattern})\t(.*)\t(.*)\t(.*)", TIES.read_text())
    return [
        _Class(name, model_type, default, tuple(tuple(tie.split("=")) for tie in ties.split()))
        for name, model_type, default, ties in rows
    ]


def _read_config(path: Path) -> dict[str, Any] | None:
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    try:
        return read_config(path)
    except InspectError:
        return None
