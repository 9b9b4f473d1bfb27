"""`--input-file`: a saved tensor, tuple or dict, `.npy`, `.npz` or safetensors."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modinspect import formats
from modinspect.errors import InspectError, describe
from modinspect.runtime.loading.pickles import load_data
from modinspect.runtime.model.inputs import Inputs


def read_inputs(file: str, float_dtype: torch.dtype, *, trust: bool) -> Inputs:
    path = Path(file).expanduser()
    if not path.is_file():
        raise InspectError(f"--input-file {file}: no such file.")
    if _is_numpy(path):
        return _numpy_inputs(path, float_dtype)
    if formats.identify(path) == "safetensors":
        from safetensors.torch import load_file

        return Inputs.of(load_file(path))
    return Inputs.of(load_data(path, file, trust=trust))


def _is_numpy(path: Path) -> bool:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    with path.open("rb") as file:
        return file.read(6) == b"\x93NUMPY"


def _numpy_inputs(path: Path, float_dtype: torch.dtype) -> Inputs:
    def tensor(array: Any) -> torch.Tensor:
        converted = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
        # numpy's default float is not torch's, and rarely what the user chose.
        return converted.to(float_dtype) if converted.dtype == torch.float64 else converted

    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return Inputs(args=(tensor(loaded),))
        with loaded:
            tensors = {name: tensor(array) for name, array in loaded.items()}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        cause = "it holds Python objects" if "pickle" in str(error) else describe(error)
        raise InspectError(f"--input-file {path} is not arrays of numbers: {cause}") from error
    unnamed = [name for name in tensors if re.fullmatch(r"arr_\d+", name)]
    return Inputs(args=tuple(tensors.pop(name) for name in unnamed), kwargs=tensors)
