"""diffusers: a model's folder, and the latents, timesteps and conditioning that it takes."""

import inspect
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from modinspect.errors import InspectError
from modinspect.formats.hub_folder import CONFIG
from modinspect.report.inventory import Inventory
from modinspect.runtime.libraries.library import (
    Library,
    Pretrained,
    config_in,
    failing_as,
    forward_arguments,
    quiet,
    reported_fit,
    setting,
)
from modinspect.runtime.model.specs import BATCH, LENGTH, Spec, Specs
from modinspect.settings.assignments import check_names
from modinspect.settings.options import Options
from modinspect.text import some

_PIPELINE = "model_index.json"
_LARGEST_IMAGE, _LARGEST_LATENT = 256, 64
_TEXT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cross_attention_dim",
)
_TIME_IDS = 6  # SDXL's original size, crop and target size


class Diffusers(Library):
    name = "diffusers"
    packages = ("diffusers",)

    def builds(self, folder: Path, options: Options) -> bool:
        if (folder / _PIPELINE).is_file():
            parts = [str(config.parent) for config in sorted(folder.glob(f"*/{CONFIG}"))]
            raise InspectError(f"{folder} is a pipeline. Give one of its models: {some(parts)}.")
        return "_class_name" in config_in(folder)

    def build(self, folder: Path, options: Options) -> nn.Module:
        with quiet(self.imported()), warnings.catch_warnings(action="ignore"):
            cls = self._class(folder, options)
            model: nn.Module = cls.from_config(config_in(folder) | options.init)
        return model

    def load(self, folder: Path, stored: Inventory, options: Options) -> Pretrained | None:
        """The library renames the keys of older files, but reads only files of the usual name."""
        usual = ("safetensors", "safetensors.index.json", "bin")
        if options.init or not any(
            (folder / f"diffusion_pytorch_model.{ending}").is_file() for ending in usual
        ):
            return None
        failing = failing_as(f"diffusers could not load {folder}")
        with quiet(self.imported()), warnings.catch_warnings(action="ignore"), failing:
            model, fit = self._class(folder, options).from_pretrained(
                folder,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                low_cpu_mem_usage=False,
            )
        return Pretrained(model, reported_fit(fit))

    def _class(self, folder: Path, options: Options) -> Any:
        diffusers, name = self.imported(), str(config_in(folder)["_class_name"])
        cls = getattr(diffusers, name, None)
        if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
            raise InspectError(f"diffusers {diffusers.__version__} has no model {name}.")
        check_names(options.init, inspect.signature(cls).parameters, name)
        return cls

    def described_inputs(self, model: Any) -> list[Specs]:
        config = vars(model).get("_internal_dict")
        channels = setting(config, "in_channels")
        if not channels:
            return []
        first, *others = forward_arguments(model)
        return [
            (
                sample,
                *filter(None, (_condition(name, config, sample) for name in others)),
                *_added_conditions(config),
            )
            for sample in _samples(first, model, config, channels)
        ]

    def turn_on_checkpointing(self, model: Any) -> bool:
        if not getattr(model, "_supports_gradient_checkpointing", False):
            return False
        model.enable_gradient_checkpointing()
        return True


def _samples(name: str, model: Any, config: Any, channels: int) -> list[Spec]:
    """The layouts of the first input, the likeliest first."""
    size = setting(config, "sample_size", "sample_height") or 32
    size = size if isinstance(size, int) else size[0]
    side = min(size, _LARGEST_IMAGE if channels <= 3 else _LARGEST_LATENT)
    image = Spec(name, (BATCH, channels, side, side), None, (2, 3))
    frames = 5 if "Autoencoder" in type(model).__name__ else 2  # causal ones keep a first frame
    side = min(side, 32)
    videos = [
        Spec(name, (BATCH, channels, frames, side, side), None, (3, 4)),
        Spec(name, (BATCH, frames, channels, side, side), None, (3, 4)),
    ]
    tokens = Spec(name, (BATCH, LENGTH, channels), None, (1,))
    signal = Spec(name, (BATCH, channels, min(size, 4096)), None, (2,))
    kinds = {type(module) for module in model.modules()}
    if any(issubclass(kind, nn.Conv3d) for kind in kinds) or "3D" in type(model).__name__:
        return [*videos, image, tokens]
    if nn.Conv2d in kinds:
        return [image, *videos]
    return [signal, tokens] if nn.Conv1d in kinds else [tokens, image, *videos]


def _condition(name: str, config: Any, sample: Spec) -> Spec | None:
    """The input for a later argument, if the config shows that the model needs it."""
    text = setting(config, *_TEXT_WIDTHS)
    pooled = setting(config, "pooled_projection_dim")
    classes = setting(config, "num_class_embeds", "num_embeds_ada_norm") and not text
    if name == "timestep" or (name == "class_labels" and classes):
        return Spec(name, (BATCH,), "int64")
    if name == "guidance" and setting(config, "guidance_embeds"):
        return Spec(name, (BATCH,))
    if name == "encoder_hidden_states" and text:
        return Spec(name, (BATCH, LENGTH, text if isinstance(text, int) else text[0]), None, (1,))
    if name == "pooled_projections" and pooled:
        return Spec(name, (BATCH, pooled))
    if name in ("img_ids", "txt_ids"):
        return Spec(name, (LENGTH, len(setting(config, "axes_dims_rope") or "thw")))
    if name == "added_time_ids":
        return Spec(name, (BATCH, 3))
    if name == "controlnet_cond" and (
        widths := setting(config, "conditioning_embedding_out_channels")
    ):
        side = sample.shape[-1] * 2 ** (len(widths) - 1)
        return Spec(name, (BATCH, setting(config, "conditioning_channels") or 3, side, side))
    return None


def _added_conditions(config: Any) -> Specs:
    if setting(config, "addition_embed_type") != "text_time":
        return ()
    joined = config.projection_class_embeddings_input_dim
    pooled = joined - _TIME_IDS * config.addition_time_embed_dim
    return (
        Spec("added_cond_kwargs.text_embeds", (BATCH, pooled)),
        Spec("added_cond_kwargs.time_ids", (BATCH, _TIME_IDS)),
    )
