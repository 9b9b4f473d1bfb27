"""TorchScript archives."""

import io
import zipfile
from pathlib import Path

from modinspect.errors import InspectError, describe
from modinspect.report.inventory import Inventory
from modinspect.runtime import private
from modinspect.runtime.loading.code import import_source
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly
from modinspect.runtime.loading.pickles import load_data
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.recording.drivers.script import load_marked
from modinspect.settings.options import Options


def load_archive(path: Path, stored: Inventory, options: Options) -> Loaded:
    for source in options.imports:
        import_source(source)
    try:
        # Under --fake too: on the meta device, the constants in its code would lose their values.
        with path.open("rb") as file:
            module = load_marked(file, "cpu")
    except RuntimeError as error:
        hint = "\nIf a library defines that operator, add --import LIBRARY."
        unknown = "Unknown builtin op" in str(error) or "Unknown type name" in str(error)
        raise InspectError(
            f"torch could not load {path}: {describe(error)}{hint if unknown else ''}"
        ) from error
    if not private.script_methods(module):
        raise WeightsOnly(
            f"{path} has no methods, as C++ torch::save writes it, so nothing ran.\n"
            "To run its weights, name the model's class: --model model.py:MyModel",
            stored,
        )
    frozen = not hasattr(module, "training")
    return Loaded(
        module=module,
        format="torchscript",
        stored=stored,
        inputs=_traced_inputs(path, options.method),
        fixed_mode=frozen or _has_record(path, "traced_inputs.pkl"),
        constants=tuple(entry for entry in stored.entries if entry.kind == "constant"),
    )


def _has_record(path: Path, name: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(record.partition("/")[2] == name for record in archive.namelist())


def _traced_inputs(path: Path, method: str) -> Inputs | None:
    """As meta tensors: torch stores only their shapes, and has no call to read them back."""
    if not _has_record(path, "traced_inputs.pkl"):
        return None
    checkpoint = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as archive, zipfile.ZipFile(checkpoint, "w") as repacked:
            for record in archive.namelist():
                name = record.partition("/")[2]
                if name.startswith("traced_inputs") or name in ("version", "byteorder"):
                    renamed = name.replace("traced_inputs", "data", 1)
                    repacked.writestr(f"archive/{renamed}", archive.read(record))
        checkpoint.seek(0)
        arguments = load_data(checkpoint, "traced_inputs.pkl", device="meta").get(method)
    except (InspectError, zipfile.BadZipFile):
        return None
    return None if arguments is None else Inputs(args=tuple(arguments))
