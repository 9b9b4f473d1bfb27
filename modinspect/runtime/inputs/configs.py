"""The inputs that a transformers or timm model's own config describes."""

from typing import Any

from modinspect.runtime.inputs.layers import BATCH, LENGTH
from modinspect.runtime.inputs.signature import signature_of
from modinspect.runtime.inputs.specs import Spec
from modinspect.runtime.model.tree import type_name

_FIRST_ORDINARY_ID, _ID_LIMIT = 5, 1000  # special tokens lie at the ends of a vocabulary


def described_model(root: Any) -> Any:
    """The transformers model that `root` is, or that PEFT has wrapped. None if there is none."""
    model = root.get_base_model() if hasattr(type(root), "get_base_model") else root
    return model if hasattr(model, "main_input_name") and hasattr(model, "config") else None


def described_inputs(root: Any, method: str) -> list[tuple[Spec, ...]]:
    """Whole sets of inputs, the fullest first."""
    timm_size = (getattr(root, "pretrained_cfg", None) or {}).get("input_size")
    if timm_size:
        return [(Spec(None, (BATCH, *timm_size), None, (2, 3)),)]
    model = described_model(root)
    if model is None or method != "forward":
        return []
    config, takes = model.config, {a.name for a in signature_of(model, method).arguments}
    names = [model.main_input_name] if isinstance(model.main_input_name, str) else []
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    other_towers = [n for n in ("input_ids", "pixel_values") if n in takes and n not in names]
    sets = [names + other_towers, names] if hasattr(config, "vision_config") else [names]
    specs = [[_spec(name, model) for name in names] for names in sets if names]
    return list(dict.fromkeys(tuple(filter(None, one)) for one in specs if all(one)))


def token_ids(root: Any) -> range | None:
    model = described_model(root)
    vocabulary = model and _setting(model.config.get_text_config(), "vocab_size")
    if not vocabulary or vocabulary < 2 * _FIRST_ORDINARY_ID:
        return None
    return range(_FIRST_ORDINARY_ID, min(vocabulary - 2, _ID_LIMIT))


def closing_token(root: Any) -> int | None:
    """BART and T5 classify a text by its last end-of-sequence token, and fail without one."""
    model = described_model(root)
    classifies = model is not None and type_name(model).endswith("ForSequenceClassification")
    return model.config.eos_token_id if classifies and model.config.is_encoder_decoder else None


def _spec(name: str, model: Any) -> Spec | None:
    config = model.config
    encoder = getattr(config, "encoder", config)
    if name.endswith("input_ids"):
        limit = _setting(
            config.get_text_config(), "max_position_embeddings", "max_target_positions"
        )
        length = min(LENGTH, limit - 2) if limit and limit > 2 else LENGTH
        choices = (2,) if type_name(model).endswith("ForMultipleChoice") else ()
        return Spec(name, (BATCH, *choices, length), "int64")
    if name.startswith("pixel_values"):
        vision = getattr(config, "vision_config", encoder)
        size = _setting(vision, "image_size") or 224
        sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
        frames = (vision.num_frames,) if _setting(vision, "num_frames") else ()
        return Spec(name, (BATCH, *frames, _setting(vision, "num_channels") or 3, *sides))
    bins = _setting(
        encoder, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
    )
    if name == "input_features" and hasattr(encoder, "num_mel_bins"):
        return Spec(name, (BATCH, bins, 2 * (_setting(encoder, "max_source_positions") or 64)))
    if name in ("input_features", "input_values") and bins:
        return Spec(name, (BATCH, _setting(encoder, "max_length") or 64, bins))
    if name in ("input_values", "inputs"):
        channels = (encoder.audio_channels,) if _setting(encoder, "audio_channels") else ()
        return Spec(name, (BATCH, *channels, 16_000))
    return None


def _setting(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
