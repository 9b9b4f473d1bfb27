"""Models in files and folders."""

from pathlib import Path

import torch
from msgspec.structs import replace

from modinspect import formats
from modinspect.errors import InspectError
from modinspect.formats.folders import usual_files
from modinspect.report.inventory import Inventory
from modinspect.runtime.loading import pickles, torchscript
from modinspect.runtime.loading.folders import load_folder
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly
from modinspect.runtime.loading.memory import require_room
from modinspect.runtime.loading.named_model import load_into_config, load_into_named
from modinspect.runtime.model.session import in_session
from modinspect.subject import Subject
from modinspect.tensors.sharing import Census


def load_file(subject: Subject, device: torch.device) -> Loaded:
    """A program is put on `device` here, since its code names devices too."""
    path, options = subject.path, subject.options
    assert path is not None
    if options.model:
        stored = _inventory(subject)
        pickles.refuse_dangerous(path, replace(stored, outside_operators=()), options)
        return load_into_named(path, stored, options)
    if subject.code_source == "folder":
        return load_folder(path, options)

    path = formats.weights_file(path)
    traits = formats.traits_of(formats.identify(path))
    stored = _inventory(subject)
    if traits.program == "export":
        from modinspect.runtime.loading.exported import load_archive

        return load_archive(path, stored, options, device)
    if traits.saved_by_torch and (stored.holds_code or not stored.entries):
        return pickles.load_module(path, stored, options)
    pickles.refuse_dangerous(path, stored, options)
    if traits.program == "torchscript":
        return torchscript.load_archive(path, stored, options, device)
    if stored.modules:
        raise InspectError(f"{path} was written by pickle.dump. Save the model with torch.save.")
    if subject.code_source == "config" and _stands_for_its_folder(path):
        return load_folder(path.parent, options)
    if subject.code_source == "config":
        return load_into_config(path.parent, path, stored, options)
    raise WeightsOnly(
        f"{path} holds weights and no code, so nothing ran.\n"
        f"To run it, name the model's class: --model model.py:MyModel",
        stored,
    )


def _stands_for_its_folder(path: Path) -> bool:
    usual = usual_files(path.parent)[:1]
    return [path] == usual or path.name.endswith(".index.json") or path.stem == "adapter_model"


def _inventory(subject: Subject) -> Inventory:
    stored, options = subject.stored, subject.options
    assert stored is not None
    is_read_whole = not options.fake or formats.traits_of(stored.format).program == "torchscript"
    if is_read_whole and not in_session():
        require_room(Census(stored.entries).totals().bytes)
    return stored
