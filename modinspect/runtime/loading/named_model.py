"""A file of weights, put into the model that `--model` or a config beside it names."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from modinspect.compare.mismatch import without_wrappers
from modinspect.errors import InspectError
from modinspect.formats.hub_folder import CONFIG, read_config
from modinspect.masking import masked_value
from modinspect.recognition.shapes import LIGHTNING_SECTION, stores_layers
from modinspect.report.inventory import Inventory, Mismatch
from modinspect.runtime.loading.arguments import defaults_of, required, stored_init
from modinspect.runtime.loading.code import builder_of, load_code
from modinspect.runtime.loading.folders import build_folder, download
from modinspect.runtime.loading.loaded import Loaded, misfit
from modinspect.runtime.loading.mending import mended, mending_note
from modinspect.runtime.loading.pickles import load_data
from modinspect.runtime.loading.weights import load_weights
from modinspect.runtime.model.session import in_session
from modinspect.runtime.model.tree import Tree
from modinspect.settings.options import Options
from modinspect.settings.targets import Code, Hub, parse_target
from modinspect.text import some

# Model zoos take these through **kwargs, so no signature shows them.
_ZOO_SIZES = {"num_classes": 1000, "in_chans": 3}


def load_into_named(path: Path, stored: Inventory, options: Options) -> Loaded:
    named = named_model(options)
    if isinstance(named, Code):
        return _load_into_code(named, path, stored, options)
    return load_into_config(named, path, stored, options)


def named_model(options: Options) -> Code | Path:
    """What `--model` names: code, or a folder with a config."""
    named = parse_target(options.model or "")
    found = download(named, replace(options, fake=True)) if isinstance(named, Hub) else named
    if isinstance(found, Path) and not (found / CONFIG).is_file():
        raise InspectError(
            "--model takes file.py:name, package.module:name, timm:NAME, torchvision:NAME, "
            f"hf:org/name or a folder with a config.json, but got {options.model}."
        )
    return found


def load_into_config(folder: Path, path: Path, stored: Inventory, options: Options) -> Loaded:
    config = read_config(folder / CONFIG)
    sizes = {"num_labels": len(config.get("id2label") or range(2))} | config
    return _filled(partial(build_folder, folder), sizes, path, stored, options)


def _load_into_code(code: Code, path: Path, stored: Inventory, options: Options) -> Loaded:
    build, function = partial(load_code, code), builder_of(code)
    if function is None:
        return load_weights(build(options), path, stored, options)
    fill = partial(_filled, build, _ZOO_SIZES | defaults_of(function), path, stored)
    section, init = stored_init(function, stored.arguments, options.init)
    given = {name.partition(".")[0] for name in (*init, *options.init)}
    lacking = [name for name in required(function) if name not in given]
    may_hold_more = lacking and stores_layers(stored)
    if may_hold_more and options.trust:
        section = LIGHTNING_SECTION
        objects = load_data(path, str(path), trust=True)[section]
        init |= {name: objects[name] for name in lacking if name in objects}
    elif may_hold_more:
        raise InspectError(
            f"{options.model} needs {some(lacking)}. The file's {LIGHTNING_SECTION} hold pickled "
            "objects, which may be those.\nIf you trust the file, add --trust."
        )
    if not init:
        return fill(options)

    # The stored settings may be those of something else, which only shares their names.
    try:
        loaded = fill(replace(options, init=init | options.init))
    except InspectError as error:
        with suppress(InspectError):
            return fill(options)
        raise InspectError(f"{error}\nArguments were taken from the file's {section}.") from error
    with suppress(InspectError):
        if misfit(loaded) and not misfit(plain := fill(options)):
            return plain
    shown = masked_value("", init).items()
    taken = some([f"{name}={value!r:.40}".partition("\n")[0] for name, value in shown], 8)
    return replace(loaded, notes=(f"Built with the file's {section}: {taken}.", *loaded.notes))


def _filled(
    build: Callable[[Options], Loaded],
    defaults: dict[str, Any],
    path: Path,
    stored: Inventory,
    options: Options,
) -> Loaded:
    """The model with the file's weights. If they do not fit, a note says what would mend that."""
    loaded = load_weights(build(options), path, stored, options)
    if not misfit(loaded) or in_session():
        return loaded

    def fit_with(changes: dict[str, Any]) -> Mismatch:
        changed = replace(options, init=options.init | changes, fake=True)
        try:
            built = build(changed)
        except InspectError as error:
            if not isinstance(error.__cause__, NotImplementedError):
                raise
            built = build(replace(changed, fake=False))  # a constructor that calls .to(device)
        return load_weights(built, path, stored, changed).mismatch or Mismatch()

    assert loaded.mismatch is not None and loaded.stored is not None
    held = {name for name, _, _ in Tree(loaded.module).tensors()}
    keys, _ = without_wrappers([entry.name for entry in loaded.stored.entries], held)
    names = [name.removeprefix(loaded.mismatch.prefix) for name in keys.values()]
    note = mending_note(*mended(loaded.mismatch, names, defaults | options.init, fit_with))
    return replace(loaded, notes=(*loaded.notes, note)) if note else loaded
