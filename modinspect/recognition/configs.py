"""Works out a transformers config from stored shapes."""

from collections.abc import Callable, Mapping
from math import gcd, isqrt
from typing import Any

from msgspec.structs import replace

from modinspect.recognition.shapes import Match, Shapes
from modinspect.recognition.templates import Template, modernised, templates_for

# Whether a file holds a tensor of its own under a name.
IsApart = Callable[[str], bool]

_TIED = "tie_word_embeddings"
_ACTIVATIONS = ("hidden_act", "activation", "activation_function", "hidden_activation")
# The size of a head in the published models of some width, where it is not 64.
_HEAD_SIZES = {
    "Bert": {384: 32},
    "ViT": {1280: 80},
    "CLIP": {1408: 88, 1664: 104},
    "Qwen2": {1536: 128, 2048: 128},
    "Gemma": {2048: 256, 4096: 256},
}
_WIDE_DECODER = 2560  # from here on, heads are mostly of 128


def matches(shapes: Shapes, is_apart: IsApart, given: Mapping[str, Any]) -> list[Match]:
    """The likeliest comes first. `given` holds what the user has set with --init."""
    templates = list(templates_for(shapes))
    stored = modernised(shapes) if templates else {}
    ranked = []
    for template in templates:
        sizes = template.sizes_in(stored)
        if all(sizes.values()) and template.expected(sizes, stored) == stored:
            lacks = any(key not in stored for tie in template.ties for key in tie)
            found = replace(match(template, sizes, is_apart, given), lacks_aliases=lacks)
            ranked.append((unlikeliness(template, sizes), found))
    return [found for _, found in sorted(ranked, key=lambda pair: pair[0])]


def unlikeliness(template: Template, sizes: dict[str, int]) -> int:
    """A class with typical sizes comes before its twins where it has them, and else after."""
    met = (len(typical) for typical in template.typical if typical.items() <= sizes.items())
    return -max(met, default=-bool(template.typical))


def match(
    template: Template, sizes: dict[str, int], is_apart: IsApart, given: Mapping[str, Any]
) -> Match:
    defaults = template.defaults
    given = {name.removeprefix("config."): value for name, value in given.items()}
    fields: dict[str, Any] = template.init | sizes
    assumed = {
        name: value for name, value in defaults.items() if name.rpartition(".")[2] in _ACTIVATIONS
    }
    for name, width in template.heads.items():
        if width not in sizes:
            continue
        if "head_dim" in sizes:
            fields[name] = sizes[width] // sizes["head_dim"]
        elif type(heads := given.get(name)) is int and heads > 0:
            fields[name] = heads
        else:
            fields[name] = assumed[name] = _likely_heads(template, sizes, width)
    _resolve_widths(fields)
    if outputs := [tie[-1] for tie in template.ties if "embed" not in tie[-1]]:
        fields[_TIED] = not all(map(is_apart, outputs))
    if defaults.get("pad_token_id", -1) >= fields.get("vocab_size", 1 << 62):
        fields["pad_token_id"] = 0  # an embedding cannot be built with its padding outside it

    init = {
        name: value for name, value in fields.items() if value != _default(name, fields, defaults)
    }
    assumed = {name: value for name, value in assumed.items() if name not in given}
    return Match(library="transformers", name=template.name, init=init, assumed=assumed)


def _likely_heads(template: Template, sizes: dict[str, int], field: str) -> int:
    width = sizes[field]
    shared = gcd(width, sizes.get("key_width", width))
    usual = 128 if "key_width" in sizes and width >= _WIDE_DECODER else 64
    for family, unusual in _HEAD_SIZES.items():
        if template.name.startswith(family):
            usual = unusual.get(width, usual)
    return width // next(size for size in (usual, 64, 32, 16, 8, 4, 2, 1) if shared % size == 0)


def _resolve_widths(fields: dict[str, Any]) -> None:
    """Replace each dimension that is a product of fields with those fields."""
    query, key = fields.pop("query_width", None), fields.pop("key_width", None)
    if query and key:
        fields["head_dim"] = max(query // max(fields["num_attention_heads"], 1), 1)
        fields["num_key_value_heads"] = key // fields["head_dim"]
    if inner := fields.pop("inner_width", None):
        fields["d_kv"] = inner // fields.get("num_heads", 1)
    for tower in ("", "vision_config."):
        if positions := fields.pop(f"{tower}positions", None):
            grid = isqrt(positions - 1)
            fields[f"{tower}image_size"] = grid * fields.get(f"{tower}patch_size", 1)


def _default(name: str, fields: dict[str, Any], defaults: dict[str, Any]) -> Any:
    """What the config takes if the field is not given. Some fields follow others."""
    match name:
        case "n_inner":
            return 4 * fields.get("n_embd", 0)
        case "head_dim" if name not in defaults:
            return fields["hidden_size"] // max(fields["num_attention_heads"], 1)
        case "head_dim" | "num_key_value_heads" | "num_decoder_layers":
            return None  # in some families these follow others, and in some they do not
    return defaults.get(name)
