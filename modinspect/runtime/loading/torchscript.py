"""TorchScript archives."""

import io
import zipfile
from pathlib import Path

import torch

from modinspect.errors import InspectError, describe
from modinspect.report.inventory import Inventory
from modinspect.runtime import private
from modinspect.runtime.loading.code import import_source
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly
from modinspect.runtime.loading.pickles import load_data
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.tree import Tree
from modinspect.runtime.recording.drivers.script import load_marked
from modinspect.settings.options import Options


def load_archive(path: Path, stored: Inventory, options: Options, device: torch.device) -> Loaded:
    for source in options.imports:
        import_source(source)
    try:
        # Under --fake too: on the meta device, the constants in its code would lose their values.
        with path.open("rb") as file:
            module = load_marked(file, str(device))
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
    with zipfile.ZipFile(path) as archive:
        records = {record.partition("/")[2]: record for record in archive.namelist()}
        frozen, traced = not hasattr(module, "training"), "traced_inputs.pkl" in records
        inputs = _traced_inputs(archive, records, options.method) if traced else None
    _move_code(module, device, traced=traced)
    return Loaded(
        module=module,
        format="torchscript",
        stored=stored,
        inputs=inputs,
        fixed_mode=frozen or traced,
        constants=tuple(entry for entry in stored.entries if entry.kind == "constant"),
    )


def _move_code(module: torch.jit.ScriptModule, device: torch.device, *, traced: bool) -> None:
    """Tracing writes the device of the day into the code, wherever it read `x.device`."""
    classes = {private.script_class(inner): inner for inner in Tree(module).modules}
    graphs = [m.graph for inner in classes.values() for m in private.script_methods(inner).values()]
    constants = [
        node
        for graph in graphs
        for node in graph.findAllNodes("prim::Constant")
        if _names_a_device(node)
    ]
    on_accelerator = [node for node in constants if node.s("value") != "cpu"]
    # Beside an accelerator, or in scripted code, "cpu" was meant.
    for node in on_accelerator or (constants if traced else []):
        node.s_("value", str(device))


def _names_a_device(constant: torch.Node) -> bool:
    """One to put tensors on. A device that is only compared with must stay."""
    value = constant.output()
    users = {use.user.kind() for use in value.uses()}
    is_device = value.type().kind() == "DeviceObjType" or users == {"aten::device"}
    return is_device and constant.hasAttribute("value") and not users & {"aten::eq", "aten::ne"}


def _traced_inputs(archive: zipfile.ZipFile, records: dict[str, str], method: str) -> Inputs | None:
    """As meta tensors: torch stores only their shapes, and has no call to read them back."""
    checkpoint = io.BytesIO()
    try:
        with zipfile.ZipFile(checkpoint, "w") as repacked:
            for name, record in records.items():
                if name.startswith("traced_inputs") or name in ("version", "byteorder"):
                    renamed = name.replace("traced_inputs", "data", 1)
                    repacked.writestr(f"archive/{renamed}", archive.read(record))
        checkpoint.seek(0)
        arguments = load_data(checkpoint, "traced_inputs.pkl", device="meta").get(method)
    except (InspectError, zipfile.BadZipFile):
        return None
    return None if arguments is None else Inputs(args=tuple(arguments))
