"""From a target to a live model."""

import torch
from msgspec.structs import replace
from torch import nn

from modinspect.errors import InspectError
from modinspect.progress import progress
from modinspect.runtime import libraries
from modinspect.runtime.loading.code import as_loaded, load_code
from modinspect.runtime.loading.files import load_file
from modinspect.runtime.loading.folders import download
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly, misfit, parse_device
from modinspect.runtime.model.imports import Imports, imports_for
from modinspect.runtime.model.randomness import seeded
from modinspect.runtime.model.tree import type_name, unwrap
from modinspect.settings.options import Options
from modinspect.settings.targets import Code, Hub, parse_target
from modinspect.subject import Subject

__all__ = ["Loaded", "WeightsOnly", "load", "misfit"]


def load(subject: Subject) -> Loaded:
    target, options = subject.target, subject.options
    device = parse_device(options.device, available=not options.fake) if options.device else None
    if subject.is_live:
        return _live(target, device, options)

    parsed = subject.parsed
    if (options.model or options.key) and isinstance(parsed, Code):
        raise InspectError(f"--model and --key are for a file of weights, and {target} is code.")
    home = device if device and not options.fake else torch.device("cpu")
    with _imports(subject) as imports, torch.inference_mode(False):
        if isinstance(parsed, Hub):
            subject = subject.at(download(parsed, options))
        with seeded(options.seed), progress(f"Loading {target}"):
            code = isinstance(parsed, Code) and load_code(parsed, options)
            loaded = code or load_file(subject, home)
        if device is not None and not options.fake:
            loaded.module.to(device)
        if options.checkpointing:
            _turn_on_checkpointing(loaded.module, options)
    return replace(loaded, imports=imports)


def _imports(subject: Subject) -> Imports:
    options, path = subject.options, subject.path
    named = parse_target(options.model) if options.model else subject.parsed
    sources = [named.source] if isinstance(named, Code) else []
    # A trusted pickle may name modules that lie beside it.
    beside = [path.parent] if options.trust and path and path.is_file() else []
    return imports_for(*sources, *options.imports, folders=beside)


def _live(model: object, device: torch.device | None, options: Options) -> Loaded:
    if (loaded := as_loaded(model, "module")) is None:
        raise InspectError(f"Expected a torch.nn.Module or a target, got {type(model).__name__}.")
    if options.model:
        raise InspectError("model= is for a file of weights, not for a live model.")
    if device is not None and not options.fake and (home := loaded.device()).type != device.type:
        raise InspectError(
            f"The model is on {home}, and inspection never moves it. Call .to('{device}') first."
        )
    switches = ("gradient_checkpointing", "activation_checkpointing", "grad_checkpointing")
    modules = loaded.module.modules() if options.checkpointing else ()
    is_on = any(vars(module).get(switch) for module in modules for switch in switches)
    if options.checkpointing and not is_on:
        raise InspectError(
            "Inspection never changes a live model. Turn on its activation checkpointing first."
        )
    return loaded


def _turn_on_checkpointing(model: nn.Module, options: Options) -> None:
    if options.mode == "eval":
        raise InspectError("--checkpointing is for training, and cannot go with --mode eval.")
    if not libraries.turn_on_checkpointing(model):
        raise InspectError(
            f"{type_name(unwrap(model))} has no switch for activation checkpointing. "
            "--checkpointing works on models from transformers, diffusers and timm."
        )
    model.train()  # the libraries checkpoint only in this mode
