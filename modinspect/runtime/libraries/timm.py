"""timm: architectures by name, and folders with its config."""

from pathlib import Path
from typing import Any

from torch import nn

from modinspect.errors import InspectError
from modinspect.formats.hub_folder import CONFIG, is_timm, read_config
from modinspect.runtime.libraries.library import Library
from modinspect.runtime.model.specs import BATCH, Spec, Specs
from modinspect.settings.assignments import suggestion
from modinspect.settings.options import Options

_ACTIVATIONS = ("gelu", "gelu_tanh", "hard_sigmoid", "hard_swish", "mish", "sigmoid", "swish")


class Timm(Library):
    name = "timm"
    packages = ("timm",)
    safe_to_unpickle = True
    reviewed_globals = (
        "timm.models._features.FeatureInfo",
        "timm.models._features.FeatureHooks",
        *(f"timm.layers.activations.{name}" for name in _ACTIVATIONS),
    )

    def create(self, name: str, init: dict[str, Any]) -> nn.Module:
        timm = self.imported()
        if not timm.is_model(name):
            hint = suggestion(name, timm.list_models(), 3)
            raise InspectError(f"timm {timm.__version__} has no {name}.{hint}")
        model: nn.Module = timm.create_model(name, **init)
        return model

    def builds(self, folder: Path, options: Options) -> bool:
        return (folder / CONFIG).is_file() and is_timm(folder)

    def build(self, folder: Path, options: Options) -> nn.Module:
        config = read_config(folder / CONFIG)
        # The older, flat config has everything at its top.
        described = config.get("pretrained_cfg", config)
        init = {"num_classes": config.get("num_classes", described.get("num_classes"))}
        init["pretrained_cfg_overlay"] = {
            name: tuple(described[name]) for name in ("input_size",) if name in described
        }
        init |= config.get("model_args", {}) | options.init
        return self.create(str(config["architecture"]), init)

    def owns(self, module: Any) -> bool:
        # Other libraries register their own classes with timm.
        return "pretrained_cfg" in getattr(module, "__dict__", ()) or super().owns(module)

    def described_inputs(self, model: Any) -> list[Specs]:
        size = (getattr(model, "pretrained_cfg", None) or {}).get("input_size")
        if not size:
            return []
        # The config is that of the published weights, whatever the model was built with.
        stem = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
        channels = getattr(model, "in_chans", None) or (
            stem.in_channels if stem and stem.in_channels <= 4 else size[0]
        )
        sides = getattr(getattr(model, "patch_embed", None), "img_size", None)
        sides = sides if isinstance(sides, tuple) else size[1:]
        return [(Spec(None, (BATCH, channels, *sides), None, (2, 3)),)]

    def turn_on_checkpointing(self, model: Any) -> bool:
        try:
            model.set_grad_checkpointing(True)
        except (AttributeError, AssertionError):  # some models assert that they cannot
            return False
        return True
