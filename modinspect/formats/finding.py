"""Model files that nobody named: those in the current folder, and those around a folder's model."""

from collections.abc import Iterator
from pathlib import Path

from modinspect import formats
from modinspect.errors import InspectError
from modinspect.formats import folders
from modinspect.formats.detect import LFS_POINTER
from modinspect.formats.spans import Span
from modinspect.report.inventory import Inventory, Neighbour


def models_here() -> list[str]:
    """The model files in the current folder, for a command that was given no target."""
    here = Path()
    if _is_one_model(here):
        return ["."]
    return sorted(p.name for p in here.iterdir() if not p.is_dir() and folders.is_model_file(p))


def _is_one_model(folder: Path) -> bool:
    """A Hugging Face folder, a pipeline, shards or a distributed checkpoint."""
    if folders.has_components(folder) or any(folder.glob("*.distcp")):
        return True
    try:
        formats.weights_file(folder)
        return formats.traits_of(formats.identify(folder)).whole_folder
    except InspectError:
        return any(path.name.endswith(".index.json") for path in folders.usual_files(folder))


def neighbours(folder: Path, stored: Inventory) -> Iterator[Neighbour]:
    """The files of weights in and under a folder, other than its model's and its components'."""
    read = set(stored.files)
    for path in folders.weight_files(folder, formats.components(folder)):
        if path in read:
            continue
        name = path.relative_to(folder).as_posix()
        if _is_unfetched_twin(path, folder):
            yield Neighbour(name=name, stored=None)
            continue
        try:
            inventory, error = formats.read_inventory(path), None
        except formats.Unreadable as failure:
            inventory, error = failure.partial, str(failure)
        read.update(inventory.files)
        training = folders.is_training_state(path)
        yield Neighbour(name=name, stored=inventory, error=error, is_training_state=training)


def _is_unfetched_twin(path: Path, folder: Path) -> bool:
    """A clone often fetches the weights in one format only."""
    twin = path.parent == folder and path.name.startswith(("pytorch_model", "diffusion_pytorch"))
    return twin and path.is_file() and Span.of(path).head(64).startswith(LFS_POINTER)
