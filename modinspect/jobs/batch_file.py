"""`run --save-batch`: the model's first real inputs, as a file that `--input-file` reads."""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from modinspect.errors import InspectError, describe
from modinspect.jobs.writing import draft_for, whole_file
from modinspect.paths import shown

if TYPE_CHECKING:
    from modinspect.runtime.watching.results import Results

# torch.save names the folder inside its archive after the file, which tells our files from models.
_MARK = "modinspect-batch"


def batch_destination(typed: Path) -> Path:
    """Call before the script runs. Only an earlier batch is overwritten."""
    path = typed.expanduser().absolute()
    if path.suffix in (".npy", ".npz", ".safetensors", ".py"):
        raise InspectError(f"--save-batch writes as torch.save does: end {typed} in .pt.")
    if not path.parent.is_dir():
        raise InspectError(f"--save-batch {typed}: there is no folder {typed.parent}.")
    if path.exists() and not _is_batch(path):
        raise InspectError(f"--save-batch would overwrite {typed}. Choose another file.")
    return path


def with_batch_saved(results: Results, path: Path) -> Results:
    """Of the first model that trained. Its report says what was saved, or why nothing was."""
    from modinspect.runtime.watching.saved_batch import save_batch

    first, *others = results.models
    trace = first.trace
    try:
        with tempfile.TemporaryDirectory() as folder:
            marked = Path(folder, f"{_MARK}.pt")
            remark = save_batch(first.model, marked)
            with draft_for(path) as draft, whole_file(path, draft) as file:
                file.write(marked.read_bytes())
        note = f"Saved a batch for --input-file {shown(str(path))}. {remark}".strip()
        trace = replace(trace, notes=(*trace.notes, note))
    except Exception as error:  # the script's own objects may refuse to be pickled
        cause = str(error) if isinstance(error, InspectError) else describe(error)
        trace = replace(trace, error=trace.error or f"No batch was saved: {cause}")
    return replace(results, models=(replace(first, trace=trace), *others))


def _is_batch(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_MARK}/data.pkl" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return path.is_file() and not path.stat().st_size
