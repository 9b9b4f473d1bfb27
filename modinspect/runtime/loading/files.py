"""Models in files and folders."""

from pathlib import Path

from modinspect import formats
from modinspect.errors import InspectError
from modinspect.hub_folder import describes_model
from modinspect.options import Options
from modinspect.report.inventory import Inventory
from modinspect.runtime import distributed
from modinspect.runtime.loading import hub, pickles, torchscript
from modinspect.runtime.loading.code import load_code
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly
from modinspect.runtime.loading.memory import require_room
from modinspect.runtime.loading.weights import load_weights
from modinspect.sharing import Census
from modinspect.targets import Code, parse_target

_PICKLES = ("torch-zip", "torch-legacy")


def load_file(path: Path, options: Options) -> Loaded:
    if options.model:
        code = parse_target(options.model)
        if not isinstance(code, Code):
            raise InspectError(
                f"--model takes file.py:name or package.module:name, but got {options.model}."
            )
        stored = _inventory(path, options)
        pickles.refuse_dangerous(path, stored, options)
        return load_weights(load_code(code, options), path, stored, options)
    if path.is_dir() and describes_model(path):
        return hub.load_folder(path, options)

    format = formats.identify(path)
    stored = _inventory(path, options)
    if format == "torchscript":
        return torchscript.load_archive(path, stored, options)
    if format == "pt2":
        from modinspect.runtime.loading.exported import load_archive

        return load_archive(path, stored, options)
    if format == "pickle" and stored.modules:
        raise InspectError(f"{path} was written by pickle.dump. Save the model with torch.save.")
    if format in _PICKLES and (stored.holds_code or not stored.entries):
        return pickles.load_module(path, stored, options)
    pickles.refuse_dangerous(path, stored, options)
    if describes_model(path.parent):
        return hub.load_beside_config(path, stored, options)
    raise WeightsOnly(
        f"{path} holds weights and no code, so nothing ran.\n"
        f"To run it, name the model's class: --model model.py:MyModel",
        stored,
    )


def _inventory(path: Path, options: Options) -> Inventory:
    stored = formats.read_inventory(path, options.key)
    if (not options.fake or stored.format == "torchscript") and not distributed.in_session():
        require_room(Census(stored.entries).totals().bytes)
    return stored
