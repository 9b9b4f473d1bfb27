"""Models that a library builds from the config in a folder, here or on the hub."""

from pathlib import Path

from msgspec.structs import replace
from torch import nn

from modinspect import formats
from modinspect.formats.hub_folder import CONFIG, adapter_in
from modinspect.report.inventory import Inventory
from modinspect.runtime import libraries
from modinspect.runtime.libraries.library import Base, Library, config_in, failing_as
from modinspect.runtime.loading import downloads
from modinspect.runtime.loading.loaded import Loaded
from modinspect.runtime.loading.memory import require_room
from modinspect.runtime.loading.pickles import refuse_dangerous
from modinspect.runtime.loading.weights import load_weights
from modinspect.runtime.model.fake import build_without_weights
from modinspect.settings.options import Options
from modinspect.settings.targets import Hub
from modinspect.tensors.sharing import Census
from modinspect.text import some

_FORMAT = "huggingface"
_QUANTIZED = "quantization_config"
_UNQUANTIZED = (
    "The config says that the weights are quantized. The model was built without that, so its "
    "dtypes, bytes and memory are those of the unquantized model."
)


def download(hub: Hub, options: Options) -> Path:
    def check_room(folder: Path) -> None:
        """Before a download, the size is known only from the config."""
        if (config := config_in(folder)) and _QUANTIZED not in config:
            inventory = build_folder(folder, replace(options, fake=True)).inventory()
            require_room(Census(inventory.entries).totals().bytes)

    return downloads.download(hub, options, check_room)


def load_folder(folder: Path, options: Options) -> Loaded:
    library = libraries.for_folder(folder, options)
    stored = None if options.fake else _checked_weights(library, folder, options)
    if base := library.base_of(folder, stored):
        return _with_adapter(library, folder, stored, base, options)
    if stored is None:
        return build_folder(folder, options)
    pretrained = library.load(folder, stored, options)
    if pretrained is None:
        return load_weights(build_folder(folder, options), folder, stored, options)
    return Loaded(
        module=pretrained.module.eval(),
        format=_FORMAT,
        stored=stored,
        mismatch=pretrained.mismatch,
        notes=pretrained.notes,
    )


def build_folder(folder: Path, options: Options) -> Loaded:
    """The model that the config describes, with fresh weights or, under --fake, none."""

    def build() -> nn.Module:
        return libraries.for_folder(folder, options).build(folder, options).eval()

    with failing_as(f"Could not build the model in {folder / CONFIG}"):
        model = build_without_weights(build) if options.fake else build()
    notes = (_UNQUANTIZED,) if _QUANTIZED in config_in(folder) else ()
    return Loaded(module=model, format=_FORMAT, notes=notes)


def _checked_weights(library: Library, folder: Path, options: Options) -> Inventory:
    """The folder's first weights, once all that the library will read is safe and has room."""
    parts = library.weight_folders(folder) or [folder]
    inventories = [formats.read_inventory(part, options.key) for part in parts]
    for part, stored in zip(parts, inventories, strict=True):
        refuse_dangerous(part, stored, options)
    require_room(sum(Census(stored.entries).totals().bytes for stored in inventories))
    return inventories[0]


def _with_adapter(
    library: Library, folder: Path, stored: Inventory | None, base: Base, options: Options
) -> Loaded:
    for_base = replace(options, init=base.init | options.init, key=None)
    places = (Path(base.source), folder / base.source, folder.parent / base.source)
    home = next((place for place in places if (place / CONFIG).is_file()), None)
    loaded = load_folder(home or download(Hub(base.source, base.revision), for_base), for_base)
    adapted = library.adapt(loaded.module, folder, stored)
    # A new head is absent from the base's file, and is then in the adapter's.
    own = [entry.name.replace(".base_layer.", ".") for entry in stored.entries] if stored else []
    fit = loaded.mismatch
    unfilled = (*fit.missing, *(name for name, _, _ in fit.misshapen)) if fit else ()
    fresh = [name for name in unfilled if not any(key.endswith(f".{name}") for key in own)]
    notes = (f"In neither the base nor the adapter, so fresh: {some(fresh)}.",) if fresh else ()
    return Loaded(
        module=adapted.module.eval(),
        format=_FORMAT,
        mismatch=adapted.mismatch,
        notes=notes,
        adapter=adapter_in(folder, own),
    )
