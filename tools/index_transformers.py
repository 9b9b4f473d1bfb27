"""Regenerates the templates from which transformers' common classes are recognised.

    python -m tools.index_transformers

Each class is built with a size of its own for every field of its config. Wherever that size turns
up in a shape, the template names the field.
"""

import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from msgspec import json
from transformers.core_model_loading import revert_weight_conversion

from modinspect.recognition.templates import TEMPLATES, Template

HEADS, HEAD, KEY_HEADS, PATCH, GRID = 6, 8, 2, 13, 4
WIDTH = 5 * HEADS * 2
TASKS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
ACTIVATIONS = ("hidden_act", "activation", "activation_function", "hidden_activation")


@dataclass
class Family:
    classes: list[str]
    sizes: dict[str, int]  # the fields that shapes tell
    layers: dict[str, int]
    heads: dict[str, str] = field(default_factory=dict)  # each field, and the width that it divides
    hidden: dict[str, int] = field(default_factory=dict)  # fields that no shape has as it is
    derived: dict[str, int] = field(default_factory=dict)  # the dimensions that these give
    variants: tuple[dict[str, Any], ...] = ({},)
    typical: tuple[dict[str, int], ...] = ()


def encoder(name: str, *more: str, typical: tuple[dict[str, int], ...] = ()) -> Family:
    return Family(
        [name + task for task in ("Model", "ForMaskedLM", *TASKS, *more)],
        {
            "vocab_size": 101, "hidden_size": WIDTH, "intermediate_size": 37,
            "max_position_embeddings": 41, "type_vocab_size": 5, "num_labels": 7,
        },
        {"num_hidden_layers": 2},
        {"num_attention_heads": "hidden_size"},
        variants=({}, {"add_pooling_layer": False}),
        typical=typical,
    )  # fmt: skip


def decoder(name: str, *typical: dict[str, int], **more: Any) -> Family:
    return Family(
        [name + task for task in ("ForCausalLM", "Model", *TASKS[:2])],
        {"vocab_size": 101, "hidden_size": WIDTH, "intermediate_size": 37, "head_dim": HEAD,
         "num_labels": 7},
        {"num_hidden_layers": 2},
        {"num_attention_heads": "query_width"},
        {"num_key_value_heads": KEY_HEADS},
        {"query_width": HEADS * HEAD, "key_width": KEY_HEADS * HEAD},
        typical=typical,
        **more,
    )  # fmt: skip


def t5(name: str, *typical: dict[str, int]) -> Family:
    return Family(
        [name + task for task in ("ForConditionalGeneration", "Model", "EncoderModel")],
        {"vocab_size": 101, "d_model": WIDTH, "d_ff": 37, "num_heads": HEADS,
         "relative_attention_num_buckets": 34},
        {"num_layers": 2, "num_decoder_layers": 3},
        hidden={"d_kv": HEAD},
        derived={"inner_width": HEADS * HEAD},
        variants=({"feed_forward_proj": "relu"}, {"feed_forward_proj": "gated-gelu"}),
        typical=typical,
    )  # fmt: skip


def images(classes: list[str], sizes: dict[str, int], **more: Any) -> Family:
    return Family(
        classes,
        {"hidden_size": 2 * WIDTH + HEADS, "intermediate_size": 43, "patch_size": PATCH,
         "num_channels": 11, **sizes},
        {"num_hidden_layers": 3},
        {"num_attention_heads": "hidden_size"},
        {"image_size": GRID * PATCH},
        {"positions": GRID**2 + 1},
        **more,
    )  # fmt: skip


def clip() -> Iterator[Family]:
    projection = {"projection_dim": 19}
    text = Family(
        ["CLIPTextModel", "CLIPTextModelWithProjection"],
        {"vocab_size": 101, "hidden_size": WIDTH, "intermediate_size": 37,
         "max_position_embeddings": 41},
        {"num_hidden_layers": 2},
        {"num_attention_heads": "hidden_size"},
    )  # fmt: skip
    vision = images(["CLIPVisionModel", "CLIPVisionModelWithProjection"], {})
    both = Family(["CLIPModel"], dict(projection), {})
    for tower, family in (("text_config", text), ("vision_config", vision)):
        for part in ("sizes", "layers", "hidden", "derived"):
            getattr(both, part).update({f"{tower}.{k}": v for k, v in vars(family)[part].items()})
        both.heads |= {f"{tower}.{k}": f"{tower}.{v}" for k, v in family.heads.items()}
        family.sizes |= projection
    yield from (both, text, vision)


FAMILIES = [
    encoder("Bert", "ForPreTraining"),
    encoder("Roberta", typical=({"type_vocab_size": 1},)),
    encoder("XLMRoberta", typical=({"type_vocab_size": 1, "vocab_size": 250_002},)),
    Family(
        [f"DistilBert{task}" for task in ("Model", "ForMaskedLM", *TASKS)],
        {"vocab_size": 101, "dim": WIDTH, "hidden_dim": 37, "max_position_embeddings": 41,
         "num_labels": 7},
        {"n_layers": 2},
        {"n_heads": "dim"},
    ),
    Family(
        [f"GPT2{task}" for task in ("LMHeadModel", "Model", *TASKS)],
        {"vocab_size": 101, "n_embd": WIDTH, "n_inner": 37, "n_positions": 41, "num_labels": 7},
        {"n_layer": 2},
        {"n_head": "n_embd"},
    ),
    decoder("Llama", variants=({}, {"attention_bias": True})),
    decoder(
        "Mistral",
        {"vocab_size": 32_000, "intermediate_size": 14_336},
        {"vocab_size": 32_768},
        {"vocab_size": 131_072},
    ),
    decoder("Gemma", {"vocab_size": 256_000}),
    decoder("Qwen2"),
    decoder("Qwen3"),
    t5("T5"),
    t5("MT5", {"vocab_size": 250_112}),
    images(
        ["ViTModel", "ViTForImageClassification"],
        {"num_labels": 7},
        variants=({}, {"add_pooling_layer": False}, {"qkv_bias": False}),
    ),
    *clip(),
    Family(
        ["WhisperForConditionalGeneration", "WhisperModel"],
        {"vocab_size": 101, "d_model": WIDTH, "encoder_ffn_dim": 37, "decoder_ffn_dim": 43,
         "num_mel_bins": 11, "max_source_positions": 41, "max_target_positions": 47},
        {"encoder_layers": 2, "decoder_layers": 3},
        {"encoder_attention_heads": "d_model", "decoder_attention_heads": "d_model"},
        hidden={"pad_token_id": 0},
    ),
]  # fmt: skip


def templates(family: Family, name: str, variant: dict[str, Any]) -> Iterator[Template]:
    """One for the names in the model, and one for those that save_pretrained writes."""
    cls = getattr(transformers, name)
    settings = family.sizes | family.layers | family.hidden | dict.fromkeys(family.heads, HEADS)
    settings |= variant | {"tie_word_embeddings": True}
    if name.endswith("ForQuestionAnswering"):
        settings["num_labels"] = 2  # the start and the end of the answer
    arguments = {k: settings.pop(k) for k in ("add_pooling_layer",) if k in settings}
    if arguments and not name.endswith("Model"):
        return
    for key in [key for key in settings if "." in key]:
        tower, inner = key.split(".")
        settings.setdefault(tower, {})[inner] = settings.pop(key)
    with torch.device("meta"):
        model = cls(cls.config_class(**settings), **arguments)

    known = family.sizes | family.derived
    symbols = {size: symbol for symbol, size in known.items()}
    assert len(symbols) == len(known), f"two sizes of {name} are equal"
    symbols[3 * WIDTH] = f"3*{symbols.get(WIDTH)}"
    state = model.state_dict(keep_vars=True)
    renamed = {key: next(iter(revert_weight_conversion(model, {key: state[key]}))) for key in state}
    for spelling in (state, {renamed[key]: tensor for key, tensor in state.items()}):
        dims = {key: [symbols.get(n, n) for n in t.shape] for key, t in spelling.items()}
        stacks, tensors = _folded(dims, family.layers)
        ties: dict[int, list[str]] = {}
        for key, tensor in spelling.items():
            ties.setdefault(id(tensor), []).append(key)
        assert all(n < 4 for shape in tensors.values() for n in shape if type(n) is int), tensors
        yield Template(
            name=name,
            init=variant,
            tensors=tensors,
            stacks=stacks,
            ties=[keys for keys in ties.values() if len(keys) > 1],
            heads=family.heads,
            defaults=_defaults(cls.config_class(), family),
            typical=family.typical,
        )


def _folded(dims: dict[str, Any], layers: dict[str, int]) -> tuple[dict[str, str], dict[str, Any]]:
    """Each stack's prefix with the field that counts it, and the keys with `*` for a layer."""
    counts: dict[str, int] = {}
    for key in dims:
        if found := re.match(r"(.*?\.)(\d+)\.", key):
            counts[found[1]] = max(counts.get(found[1], 0), int(found[2]) + 1)
    fields = {count: name for name, count in layers.items()}
    tensors = {}
    for key, shape in dims.items():
        first = re.sub(r"\.\d+\.", ".0.", key, count=1)
        second = re.sub(r"\.\d+\.", ".1.", key, count=1)
        in_all = first != second and second in dims
        tensors[re.sub(r"\.\d+\.", ".*.", key, count=1) if in_all else key] = shape
    return {prefix: fields[count] for prefix, count in counts.items()}, tensors


def _defaults(config: Any, family: Family) -> dict[str, Any]:
    towers = {name.rpartition(".")[0] for name in family.layers}
    common = [*ACTIVATIONS, "tie_word_embeddings", "pad_token_id"]
    names = [*family.sizes, *family.layers, *family.heads, *family.hidden]
    names += [f"{tower}.{name}".lstrip(".") for tower in sorted(towers) for name in common]
    names += [name for variant in family.variants for name in variant]
    values = {}
    for name in names:
        tower, _, inner = name.rpartition(".")
        held = getattr(config, tower) if tower else config
        values[name] = getattr(held, inner, None)
    return {name: value for name, value in values.items() if value is not None}


def main() -> None:
    transformers.logging.set_verbosity_error()
    rows = dict.fromkeys(
        f"{template.marker()}\t{json.encode(template).decode()}\n"
        for family in FAMILIES
        for name in family.classes
        for variant in family.variants
        for template in templates(family, name, variant)
    )
    header = (
        f"# Written by tools/index_transformers.py from transformers {transformers.__version__}.\n"
    )
    TEMPLATES.write_bytes(gzip.compress("".join([header, *rows]).encode(), mtime=0))


if __name__ == "__main__":
    main()
