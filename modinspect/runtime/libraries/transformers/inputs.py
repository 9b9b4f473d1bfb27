"""The inputs that a transformers model's own config describes."""

from math import isqrt
from typing import Any

from torch import Tensor

from modinspect.runtime.libraries.library import forward_arguments, setting
from modinspect.runtime.model.specs import BATCH, LENGTH, Spec, Specs
from modinspect.runtime.model.tree import type_name

_FIRST_ORDINARY_ID, _ID_LIMIT = 5, 1000  # special tokens lie at the ends of a vocabulary
_GRID = 4  # patches a side, for a model that takes images of any size
_TOWERS = {
    "vision_config": ("input_ids", "pixel_values"),
    "audio_config": ("input_ids", "input_features"),
}


def input_sets(model: Any) -> list[Specs]:
    config, takes = model.config, forward_arguments(model)
    if "past_time_features" in takes and setting(config, "lags_sequence"):
        return [_series(config)]
    main = model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    towers = next((inputs for key, inputs in _TOWERS.items() if hasattr(config, key)), ())
    others = [name for name in towers if name in takes and name not in names]
    specs = [[_spec(name, model) for name in each] for each in (names + others, names)]
    sets = [tuple(filter(None, each)) for each in specs if all(each)]
    if _image_token(config) is not None and {"input_ids", "pixel_values"} <= {*names, *others}:
        sets[:1] = _with_placeholders(model, takes) + ([] if others else sets[:1])
    return list(dict.fromkeys(sets))


def token_ids(model: Any) -> range | None:
    config = model.config
    vocabulary = setting(config.get_text_config(), "vocab_size")
    if not vocabulary or vocabulary < 2 * _FIRST_ORDINARY_ID:
        return None
    marks = (v for k, v in vars(config).items() if k.startswith(("image_tok", "video_tok")))
    special = [mark for mark in marks if isinstance(mark, int) and mark > 2 * _FIRST_ORDINARY_ID]
    return range(_FIRST_ORDINARY_ID, min(vocabulary - 2, _ID_LIMIT, *special))


def arrange_values(model: Any, tensors: dict[str, Tensor]) -> None:
    config, ids = model.config, tensors.get("input_ids")
    if ids is None:
        return
    # BART and T5 classify a text by its last end-of-sequence token, and fail without one.
    if type_name(model).endswith("ForSequenceClassification") and config.is_encoder_decoder:
        ids[..., -1] = config.eos_token_id
    image = _image_token(config)
    if image is None or "pixel_values" not in tensors:
        return
    # After the first token, the ids beyond the usual length stand for the image.
    ids[ids == image] = image + 1
    ids[..., 1 : 1 + max(ids.shape[-1] - LENGTH, 0)] = image
    if "image_grid_thw" in tensors:
        grid = tensors["image_grid_thw"]
        grid[:, 0], grid[:, 1:] = 1, isqrt(len(tensors["pixel_values"]) // len(grid))
    for name in tensors.keys() & {"mm_token_type_ids", "token_type_ids"}:
        tensors[name].copy_(ids == image)
    if "image_sizes" in tensors:
        tensors["image_sizes"].fill_(tensors["pixel_values"].shape[-1])


def _image_token(config: Any) -> int | None:
    found = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token for token in found if isinstance(token, int) and token >= 0), None)


def _with_placeholders(model: Any, takes: list[str]) -> list[Specs]:
    """Text with room for an image, in each number of tokens that the config may mean."""
    config, vision = model.config, model.config.vision_config
    image, patch = _spec("pixel_values", model), setting(vision, "patch_size")
    assert image is not None
    merged = (setting(vision, "spatial_merge_size") or setting(config, "scale_factor") or 1) ** 2
    extras = []
    if "image_grid_thw" in takes:
        width = 3 * (setting(vision, "temporal_patch_size") or 1) * patch**2
        image, patches = Spec("pixel_values", (BATCH * _GRID**2, width)), _GRID**2
        extras.append(Spec("image_grid_thw", (BATCH, 3), "int64"))
    else:
        patches = (image.shape[-1] // patch) ** 2 if isinstance(patch, int) else 0
    if "pixel_attention_mask" in takes:  # these take several images for each text
        image = Spec(image.name, (BATCH, 1, *image.shape[1:]))
    if "image_sizes" in takes and setting(config, "spatial_merge_size"):
        merged = config.spatial_merge_size**2
        extras.append(Spec("image_sizes", (BATCH, 2), "int64"))
    stated = setting(config, "mm_tokens_per_image", "num_query_tokens")
    counts = (stated, patches // merged, setting(config, "image_seq_length"), patches + 1)
    sets = []
    for count in dict.fromkeys(filter(None, (*counts, patches // 4))):
        names = ["input_ids", *({"mm_token_type_ids", "token_type_ids"} & set(takes))]
        texts = (Spec(name, (BATCH, LENGTH + count), "int64") for name in sorted(names))
        sets.append((*texts, image, *extras))
    return sets


def _series(config: Any) -> Specs:
    """A forecaster looks further back than its context, by its longest lag."""
    width = (config.input_size,) if config.input_size > 1 else ()
    past = config.context_length + max(config.lags_sequence)
    specs = [Spec("past_observed_mask", (BATCH, past, *width))]
    for when, length in (("past", past), ("future", config.prediction_length)):
        features = config.num_time_features + config.num_dynamic_real_features
        specs.append(Spec(f"{when}_values", (BATCH, length, *width)))
        specs.append(Spec(f"{when}_time_features", (BATCH, length, features)))
    for kind, dtype in (("categorical", "int64"), ("real", None)):
        if count := setting(config, f"num_static_{kind}_features"):
            specs.append(Spec(f"static_{kind}_features", (BATCH, count), dtype))
    return tuple(specs)


def _spec(name: str, model: Any) -> Spec | None:
    config = model.config
    encoder = getattr(config, "encoder", config)
    if name.endswith("input_ids"):
        limit = setting(config.get_text_config(), "max_position_embeddings", "max_target_positions")
        length = min(LENGTH, limit - 2) if limit and limit > 2 else LENGTH
        choices = (2,) if type_name(model).endswith("ForMultipleChoice") else ()
        return Spec(name, (BATCH, *choices, length), "int64")
    if name.startswith("pixel_values"):
        vision = getattr(config, "vision_config", encoder)
        size = setting(vision, "image_size", "crop_size") or 224
        sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
        frames = filter(None, [setting(vision, "num_frames", "frames_per_clip")])
        shape = (BATCH, *frames, setting(vision, "num_channels") or 3, *sides)
        return Spec(name, shape, None, (len(shape) - 2, len(shape) - 1))
    if name == "past_values" and setting(config, "context_length"):
        channels = setting(config, "num_input_channels") or 1
        return Spec(name, (BATCH, config.context_length, channels))
    encoder = getattr(config, "audio_config", encoder)
    bins = setting(
        encoder, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
    )
    if name == "input_features" and hasattr(encoder, "num_mel_bins"):
        return Spec(name, (BATCH, bins, 2 * (setting(encoder, "max_source_positions") or 64)))
    if name in ("input_features", "input_values") and bins:
        return Spec(name, (BATCH, setting(encoder, "max_length") or 64, bins))
    if name in ("input_values", "inputs"):
        channels = (encoder.audio_channels,) if setting(encoder, "audio_channels") else ()
        return Spec(name, (BATCH, *channels, 16_000))
    return None
