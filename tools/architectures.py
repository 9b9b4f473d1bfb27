"""Builds every timm and torchvision architecture without weights, and notes what it would save."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch.overrides import TorchFunctionMode

from modinspect.runtime.libraries.torchvision import build as build_torchvision

# No layer has these sizes by chance, so they show which dimensions follow an argument.
CLASSES, CHANNELS = 1237, 7


class Weightless(TorchFunctionMode):
    """Weights go on the meta device and are not initialised. Arithmetic on sizes stays real."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.empty, torch.randn):
            return torch.empty(*args, **kwargs | {"device": "meta"})
        name, first = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        if name.endswith("_") and not name.endswith("__") and getattr(first, "is_meta", False):
            return first
        return func(*args, **kwargs)


def names() -> Iterator[tuple[str, str]]:
    for name in torchvision.models.list_models(exclude="quantized_*"):
        yield "torchvision", name
    for name in timm.list_models():
        yield "timm", name


def build(library: str, name: str, **init: Any) -> torch.nn.Module:
    make = timm.create_model if library == "timm" else build_torchvision
    with warnings.catch_warnings(action="ignore"):
        try:
            with Weightless():
                return make(name, **init)
        except (RuntimeError, NotImplementedError):  # a real tensor met one on meta
            with torch.device("meta"):
                return make(name, **init)


def saved(library: str, name: str, cache: Path | None = None) -> list[dict[str, Any]]:
    """For each way to build it: `init`, the `shapes` by key, and the names of the `modules`."""
    file = cache and cache / f"{library}-{name}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    variants = []
    for init in _ways_to_build(library, name):
        try:
            state = build(library, name, **init).state_dict()
        except Exception as error:
            print(f"{library}:{name} does not build with {init}: {error!r:.120}", flush=True)
            continue
        shapes = {key: list(tensor.shape) for key, tensor in state.items()}
        variants.append({"init": init, "shapes": shapes, "modules": list(state._metadata)})
    if file:
        file.write_text(json.dumps(variants))
    return variants


def _ways_to_build(library: str, name: str) -> Iterator[dict[str, Any]]:
    probe = {"num_classes": CLASSES, "in_chans": CHANNELS}
    if library == "timm":
        yield from ({}, probe, {"num_classes": 0})
        return
    task = torchvision.models.get_model_builder(name).__module__.split(".")[2]
    if task == "optical_flow":
        yield {}
    elif task == "detection":
        yield from ({}, {"num_classes": CLASSES})
    elif task == "segmentation":
        for extra in ({},) if name.startswith("lraspp") else ({}, {"aux_loss": True}):
            yield from (extra, extra | probe)
    else:
        for extra in ({}, {"aux_logits": False}) if task in ("googlenet", "inception") else ({},):
            for init in ({}, probe, {"num_classes": 0}, {"num_classes": None}):
                yield extra | init
