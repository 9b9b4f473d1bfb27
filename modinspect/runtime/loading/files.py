"""Models in files and folders."""

from modinspect import formats
from modinspect.errors import InspectError
from modinspect.report.inventory import Inventory
from modinspect.runtime.loading import hub, pickles, torchscript
from modinspect.runtime.loading.code import load_code
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly
from modinspect.runtime.loading.memory import require_room
from modinspect.runtime.loading.weights import load_weights
from modinspect.runtime.model.session import in_session
from modinspect.settings.targets import Code, parse_target
from modinspect.subject import Subject
from modinspect.tensors.sharing import Census

_PICKLES = ("torch-zip", "torch-legacy")


def load_file(subject: Subject) -> Loaded:
    path, options = subject.path, subject.options
    assert path is not None
    if options.model:
        code = parse_target(options.model)
        if not isinstance(code, Code):
            raise InspectError(
                f"--model takes file.py:name or package.module:name, but got {options.model}."
            )
        stored = _inventory(subject)
        pickles.refuse_dangerous(path, stored, options)
        return load_weights(load_code(code, options), path, stored, options)
    if subject.code_source == "folder":
        return hub.load_folder(path, options)

    path = formats.weights_file(path)
    format = formats.identify(path)
    stored = _inventory(subject)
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
    if subject.code_source == "config":
        return hub.load_beside_config(path, stored, options)
    raise WeightsOnly(
        f"{path} holds weights and no code, so nothing ran.\n"
        f"To run it, name the model's class: --model model.py:MyModel",
        stored,
    )


def _inventory(subject: Subject) -> Inventory:
    stored, options = subject.stored, subject.options
    assert stored is not None
    if (not options.fake or stored.format == "torchscript") and not in_session():
        require_room(Census(stored.entries).totals().bytes)
    return stored
