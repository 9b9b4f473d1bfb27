"""Whole modules, and plain data, written by `torch.save`."""

import _compat_pickle
import pickle
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import nn

from modinspect.errors import InspectError, Refused, describe
from modinspect.formats.pickle_names import dangerous
from modinspect.report.inventory import Inventory
from modinspect.runtime.loading.code import import_source
from modinspect.runtime.loading.loaded import Loaded, WeightsOnly
from modinspect.runtime.loading.trust import Policy
from modinspect.settings.options import Options
from modinspect.text import some


def refuse_dangerous(path: Path, stored: Inventory, options: Options) -> None:
    """Weights are read without unpickling, but a file like this should not pass in silence."""
    if not options.trust and (found := dangerous(stored.pickle_globals)):
        raise Refused(
            f"{path} was not loaded: unpickling it would run {some(found)}.\n"
            "If you trust the file, add --trust."
        )
    if not options.trust and stored.outside_operators:
        raise Refused(
            f"{path} was not loaded: its code reaches outside the process, with "
            f"{some(stored.outside_operators)}.\nIf you trust the file, add --trust."
        )


def load_module(path: Path, stored: Inventory, options: Options) -> Loaded:
    policy = Policy([import_source(source) for source in options.imports])
    if not options.trust:
        _refuse_unknown(path, stored, policy, options)
    found = _load(path, str(path), policy, options.trust, "meta" if options.fake else "cpu")
    for key in stored.section_path:
        found = found[key] if hasattr(found, "__getitem__") else getattr(found, str(key))
    if not isinstance(found, nn.Module):
        raise WeightsOnly(f"{path} holds no model: it is a {type(found).__name__}.", stored)
    return Loaded(module=found, format=stored.format, stored=stored, notes=stored.notes)


def load_data(
    source: Path | IO[bytes], label: str, *, trust: bool = False, device: str = "cpu"
) -> Any:
    """Tensors in plain containers."""
    return _load(source, label, Policy(), trust, device)


def _refuse_unknown(path: Path, stored: Inventory, policy: Policy, options: Options) -> None:
    try:
        refused = policy.refused(stored.pickle_globals)
    except ImportError as error:
        raise InspectError(f"{path} needs {error.name}, which is not installed.") from error
    if not refused:
        return
    command = shlex.join(
        ["modinspect", "trace", str(path), *(f"--import={i}" for i in options.imports)]
    )
    lines = [f"{path} was not loaded: that would run {some(refused, 12)}."]
    if stored.modules and not dangerous(refused) and not stored.holds_graph:
        lines.append(f"If those are your classes, say where they are: {command} --import FILE.py")
    lines.append(f"If you trust the file to run its own Python: {command} --trust")
    raise Refused("\n".join(lines))


def _load(source: Path | IO[bytes], label: str, policy: Policy, trust: bool, device: str) -> Any:
    class Unpickler(pickle.Unpickler):
        """Checks each name again as it is used, whatever the scan beforehand saw."""

        def find_class(self, module: str, name: str) -> Any:
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
            module = _compat_pickle.IMPORT_MAPPING.get(module, module)
            if trust and module != "__main__":
                return policy.imported(module, name) or super().find_class(module, name)
            found = policy.resolve(module, name)
            if found is None and module == "__main__":
                raise Refused(
                    f"{label} needs {name} from the script that saved it. Add --import SCRIPT.py."
                )
            if found is None:
                raise PermissionError(f"{module}.{name}")
            return found

    pickle_module = SimpleNamespace(
        __name__="pickle",
        Unpickler=Unpickler,
        load=lambda file, **how: Unpickler(file, **how).load(),
    )
    try:
        # Given a path, torch.load would choose the format by its ending.
        file = source.open("rb") if isinstance(source, Path) else source
        with file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, device, pickle_module, weights_only=False)
    except InspectError:
        raise
    except PermissionError as error:
        raise Refused(
            f"{label} was not loaded: that would run {error}.\nIf you trust the file, add --trust."
        ) from error
    except ImportError as error:
        raise InspectError(
            f"{label} needs {error.name}, which cannot be imported. "
            "Install it, or name its file with --import."
        ) from error
    except Exception as error:
        raise InspectError(f"torch could not load {label}: {describe(error)}") from error
