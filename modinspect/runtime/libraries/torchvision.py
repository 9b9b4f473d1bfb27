"""torchvision: architectures by name, and the sizes that they were published for."""

import inspect
from importlib import import_module
from typing import Any

from torch import nn

from modinspect.errors import InspectError
from modinspect.runtime.libraries.library import Library
from modinspect.runtime.model.specs import BATCH, Spec, Specs
from modinspect.settings.assignments import suggestion

_HEADS = ("fc", "classifier", "heads", "head")
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_DETECTION_HELPERS = (
    "BalancedPositiveNegativeSampler",
    "BoxCoder",
    "BoxLinearCoder",
    "Matcher",
    "SSDMatcher",
)
# By class: the frames, if any, and the image. The others take the usual 224 by 224.
_PUBLISHED_SIZES = {
    "Inception3": (299, 299),
    "MViT": (16, 224, 224),
    "S3D": (16, 224, 224),
}


class Torchvision(Library):
    name = "torchvision"
    packages = ("torchvision",)
    safe_to_unpickle = True
    reviewed_globals = (
        *(f"torchvision.models.detection._utils.{name}" for name in _DETECTION_HELPERS),
        "torchvision.models.optical_flow.raft._pass_through_h",
        "torchvision.ops.boxes.box_iou",
        "torchvision.ops.poolers.LevelMapper",
    )

    def create(self, name: str, init: dict[str, Any]) -> nn.Module:
        torchvision = self.imported()
        known = torchvision.models.list_models()
        if name.lower() not in known:
            hint = suggestion(name, known, 3)
            raise InspectError(f"torchvision {torchvision.__version__} has no {name}.{hint}")
        return build(name, **init)

    def described_inputs(self, model: Any) -> list[Specs]:
        size = _PUBLISHED_SIZES.get(type(model).__name__)
        if size is None:
            return []
        shape = (BATCH, 3, *size)
        return [(Spec(None, shape, None, (len(shape) - 2, len(shape) - 1)),)]


def build(name: str, in_chans: int | None = None, **init: Any) -> nn.Module:
    """Fresh weights, and no download.

    As in timm, `in_chans` sets the first convolution's channels, and `num_classes=0` leaves out
    the last layer. `num_classes=None` leaves out the whole head.
    """
    builder = import_module("torchvision.models").get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        init = {"weights_backbone": None} | init
    if name.endswith(("googlenet", "inception_v3")):
        init = {"init_weights": True} | init  # the default, which warns unless it is stated
    headless = "num_classes" in init and not init["num_classes"]
    whole_head = headless and init.pop("num_classes") is None
    model: nn.Module = builder(**init)
    if headless:
        _remove_head(model, whole=whole_head)
    if in_chans is not None:
        _set_channels(model, in_chans)
    return model


def _remove_head(model: nn.Module, *, whole: bool) -> None:
    head = next((name for name in _HEADS if hasattr(model, name)), None)
    if head is None:
        raise ValueError(f"{type(model).__name__} has no head to leave out")
    if not whole:
        layers = model.get_submodule(head).named_modules(prefix=head)
        *_, head = (n for n, layer in layers if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)))
    model.set_submodule(head, nn.Identity())


def _set_channels(model: nn.Module, channels: int) -> None:
    first = next(layer for layer in model.modules() if isinstance(layer, _CONVOLUTIONS))
    first.in_channels = channels
    first.weight = nn.Parameter(
        first.weight.new_empty(first.out_channels, channels, *first.kernel_size)
    )
    first.reset_parameters()
