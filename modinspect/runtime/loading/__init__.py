"""From a target to a live model."""

import torch
from torch import nn

from modinspect.errors import InspectError
from modinspect.progress import progress
from modinspect.runtime.loading import hub
from modinspect.runtime.loading.code import load_code
from modinspect.runtime.loading.files import load_file
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly, misfit, parse_device
from modinspect.runtime.model.randomness import seeded
from modinspect.settings.options import Options
from modinspect.settings.targets import Code, Hub
from modinspect.subject import Subject

__all__ = ["Loaded", "WeightsOnly", "load", "misfit"]


def load(subject: Subject) -> Loaded:
    target, options = subject.target, subject.options
    device = parse_device(options.device, available=not options.fake) if options.device else None
    if isinstance(target, nn.Module):
        return _live(Loaded.of(target, "module"), device, options)
    if type(target).__name__ == "ExportedProgram":
        from modinspect.runtime.loading.exported import from_program

        return _live(from_program(target), device, options)
    if subject.is_live:
        raise InspectError(f"Expected a torch.nn.Module or a target, got {type(target).__name__}.")

    parsed = subject.parsed
    if (options.model or options.key) and isinstance(parsed, Code):
        raise InspectError(f"--model and --key are for a file of weights, and {target} is code.")
    if isinstance(parsed, Hub):
        subject = subject.at(hub.download(parsed.repo, options))
    with seeded(options.seed), torch.inference_mode(False), progress(f"Loading {target}"):
        loaded = load_code(parsed, options) if isinstance(parsed, Code) else load_file(subject)
    if device is not None and not options.fake:
        loaded.module.to(device)
    return loaded


def _live(loaded: Loaded, device: torch.device | None, options: Options) -> Loaded:
    if options.model:
        raise InspectError("model= is for a file of weights, not for a live model.")
    if device is not None and not options.fake and (home := loaded.device()).type != device.type:
        raise InspectError(
            f"The model is on {home}, and inspection never moves it. Call .to('{device}') first."
        )
    return loaded
