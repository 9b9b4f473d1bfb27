"""`[tool.modinspect]` in the nearest `pyproject.toml` that has it."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from modinspect.errors import InspectError
from modinspect.names import grouped
from modinspect.paths import matching, shown
from modinspect.report.findings import Severity
from modinspect.settings.assignments import parse_assignments
from modinspect.settings.options import Mode, Typed, choose, overriding
from modinspect.settings.quantities import parse_bytes, parse_count
from modinspect.settings.targets import names_hub

_OUR_NAME = re.compile(r"(tools?[._-])?mod(ule|el)?[-_ ]?ins?pect(or)?([._-]\w+)?", re.IGNORECASE)
_OTHER_PLACES = (
    "modinspect.toml", ".modinspect.toml", "modinspect.ini", "modinspect.cfg", ".modinspectrc",
    ".modinspect.yaml", ".modinspect.yml", "setup.cfg", "tox.ini",
)  # fmt: skip


class ConfiguredModel(Struct, frozen=True):
    """`settings` are the fields of Config that this model's own table sets."""

    target: str
    typed: Typed
    settings: dict[str, Any]


class Config(Struct, frozen=True, kw_only=True):
    """Every path leads from the current folder, so that reports hold no absolute ones."""

    root: Path = Path()
    file: Path | None = None
    models: tuple[ConfiguredModel, ...] = ()
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    ignore_names: dict[str, tuple[str, ...]] = {}
    ties: tuple[tuple[str, ...], ...] = ()
    max_params: int | None = None
    max_bytes: int | None = None
    baseline: Path | None = None
    fail_on: Severity = "error"
    strict: bool = False
    causal: bool = False
    tables: dict[str, list[ConfiguredModel]] = {}  # `models`, by the absolute path of the target

    def tables_of(self, target: str) -> list[ConfiguredModel]:
        return self.tables.get(os.path.abspath(target), [])


def load_config() -> Config:
    here = Path.cwd()
    for folder in (here, *here.parents):
        file = Path(shown(folder / "pyproject.toml"))
        _refuse_misplaced(file.parent)
        try:
            if (table := _our_table(file)) is not None:
                return Config(root=file.parent, file=file, **_read_settings(table, file.parent))
        except (InspectError, tomllib.TOMLDecodeError, OSError) as error:
            raise InspectError(f"{file}: {error}") from error
        except UnicodeError as error:
            raise InspectError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    return Config()


def _refuse_misplaced(folder: Path) -> None:
    """Settings that we passed over would let through what they are there to stop."""
    for file in (folder / name for name in _OTHER_PLACES if os.path.isfile(folder / name)):
        if "modinspect" in file.name or re.search(
            rb"(?m)^\[(tool.)?modinspect]", file.read_bytes()
        ):
            raise InspectError(
                f"{file} is not read. Move modinspect's settings to {folder / 'pyproject.toml'}, "
                "under [tool.modinspect]."
            )


def _our_table(file: Path) -> object:
    text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
    if not _OUR_NAME.search(text):
        return None
    document = tomllib.loads(text)
    for path in _near_misses(document):
        raise InspectError(f"modinspect's table is spelled [tool.modinspect], not [{path}].")
    return document.get("tool", {}).get("modinspect")


def _near_misses(document: dict[str, Any]) -> Iterator[str]:
    """Tables that are meant for us, and that we would pass over."""
    yield from filter(_OUR_NAME.fullmatch, document)
    for outer, table in document.items():
        if outer.lower() in ("tool", "tools") and isinstance(table, dict):
            paths = (f"{outer}.{name}" for name in table if _OUR_NAME.fullmatch(name))
            yield from (path for path in paths if path != "tool.modinspect")


# Each reader takes a key, its value and the config's folder.
_Reader = Callable[[str, Any, Path], Any]


def _plain(kind: Any) -> _Reader:
    return lambda key, value, root: _convert(key, value, kind)


def _convert(key: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InspectError(f"{key} cannot be {value!r}. {error}.") from error


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(key: str, value: object, root: Path) -> tuple[str, ...]:
    return tuple(text.strip() for text in _convert(key, _listed(value), list[str]))


def _choice(kind: Any) -> _Reader:
    return lambda key, value, root: choose(key, value, get_args(kind))


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-").removeprefix("--")


def _rules(key: str, value: object, root: Path) -> tuple[str, ...]:
    return tuple(map(_spelled, " ".join(_texts(key, value, root)).replace(",", " ").split()))


def _ignore_names(key: str, value: object, root: Path) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, dict):
        raise InspectError(f'{key} maps rules to globs: {{ unused-parameter = ["aux.*"] }}.')
    globs: dict[str, tuple[str, ...]] = {}
    for rule, names in value.items():
        globs[_spelled(rule)] = globs.get(_spelled(rule), ()) + _texts(f"{key}.{rule}", names, root)
    return globs


def _ties(key: str, value: object, root: Path) -> tuple[tuple[str, ...], ...]:
    groups = _listed(value)
    if groups and all(isinstance(name, str) for name in groups):
        groups = [groups]
    ties = tuple(_texts(key, group, root) for group in groups)
    if any(len(set(names)) < 2 for names in ties):
        raise InspectError(f'each of {key} needs two names: [["emb.weight", "head.weight"]].')
    return ties


def _assignments(key: str, value: object, root: Path) -> dict[str, Any]:
    return value if isinstance(value, dict) else parse_assignments(key, _texts(key, value, root))


def _path(key: str, value: object, root: Path) -> str:
    if not (text := _convert(key, value, str).strip()):
        raise InspectError(f"{key} is empty.")
    path = root / os.path.expanduser(text.replace("\\", "/"))
    return shown(path)


def _code(key: str, value: object, root: Path) -> str:
    """A file, folder or module, with or without `:name`, as the current folder reaches it."""
    path, text = _path(key, value, root), str(value).strip()
    source, colon, name = text.partition(":")
    if (names_hub(text) or text.startswith(("timm:", "torchvision:"))) and not Path(path).exists():
        return text
    is_module = (colon or key == "import") and not source.endswith(".py")
    if not is_module or not all(map(str.isidentifier, source.split("."))) or Path(path).exists():
        return path
    # A module beside the config cannot be imported by name from a folder below it.
    stem = root.joinpath(*source.split("."))
    files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
    return f"{files[0].as_posix()}{colon}{name}" if files and root != Path() else text


def _imports(key: str, value: object, root: Path) -> tuple[str, ...]:
    return tuple(_code(key, text, root) for text in _texts(key, value, root))


def _models(key: str, value: object, root: Path) -> tuple[ConfiguredModel, ...]:
    entries: list[tuple[ConfiguredModel, bool]] = []  # with whether it only matched a glob
    for entry in _listed(value):
        table = entry if isinstance(entry, dict) else {"target": entry}
        fields = _read_table(table, {"target": _code} | _OPTIONS | _PER_MODEL, root)
        if "target" not in fields:
            raise InspectError(f'each table in {key} needs a target, such as target = "model.pt".')
        target = fields.pop("target")
        if "import" in fields:
            fields["imports"] = fields.pop("import")
        if "no_backward" in fields:
            fields["backward"] = not fields.pop("no_backward")
        settings = {name: fields.pop(name) for name in Config.__struct_fields__ if name in fields}
        entries += [(ConfiguredModel(t, fields, settings), t != target) for t in matching(target)]
    return tuple(m for same in grouped(entries, lambda e: e[0].target) for m in _merged(same))


def _merged(entries: list[tuple[ConfiguredModel, bool]]) -> list[ConfiguredModel]:
    """For one target. Each table that names it is a model, over what its globs and mentions say."""
    own = [m for m, by_glob in entries if not by_glob and (m.typed or m.settings)]
    typed, settings = dict[str, Any](), dict[str, Any]()
    for model, _ in entries:
        if model not in own:
            typed, settings = overriding(typed, model.typed), settings | model.settings
    return [
        ConfiguredModel(model.target, overriding(typed, model.typed), settings | model.settings)
        for model in own or [ConfiguredModel(entries[0][0].target, {}, {})]
    ]


_OPTIONS: dict[str, _Reader] = {
    "model": _code,
    "init": _assignments,
    "key": _plain(str),
    "import": _imports,
    "fake": _plain(bool),
    "device": _plain(str),
    "world-size": _plain(int),
    "timeout": _plain(float),
    "input": _texts,
    "value": _assignments,
    "input-file": _path,
    "mode": _choice(Mode),
    "method": _plain(str),
    "backward": _plain(bool),
    "no-backward": _plain(bool),
    "seed": _plain(int),
    "dtype": _plain(str),
    "autocast": _plain(str),
    "causal": _plain(bool),
}
_PER_MODEL: dict[str, _Reader] = {
    "ties": _ties,
    "max-params": lambda key, value, root: parse_count(key, value),
    "max-bytes": lambda key, value, root: parse_bytes(key, value),
    "baseline": lambda key, value, root: Path(_path(key, value, root)),
}
_SETTINGS: dict[str, _Reader] = _PER_MODEL | {
    "models": _models,
    "select": _rules,
    "ignore": _rules,
    "ignore-names": _ignore_names,
    "fail-on": _choice(Severity),
    "strict": _plain(bool),
    "causal": _plain(bool),
}


def _read_settings(table: object, root: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InspectError("[tool.modinspect] is one table, in single brackets.")
    fields = _read_table(table, _SETTINGS, root)
    by_target = grouped(fields.get("models", ()), lambda model: model.target)
    return fields | {"tables": {os.path.abspath(same[0].target): same for same in by_target}}


def _read_table(table: dict[str, Any], readers: dict[str, _Reader], root: Path) -> dict[str, Any]:
    fields = {}
    for typed, value in table.items():
        key = _spelled(typed)
        if key not in readers:
            raise InspectError(_why_unknown(typed, readers))
        if (field := key.replace("-", "_")) in fields:
            raise InspectError(f"{key} is set twice, in two spellings. Keep one.")
        fields[field] = readers[key](key, value, root)
    return fields


def _why_unknown(typed: str, known: Collection[str]) -> str:
    key = _spelled(typed)
    if key == "trust":
        return "the config cannot grant trust. Remove the key, and pass --trust if you mean it."
    if key in _SETTINGS:
        return f"{key} applies to every model: move it up, directly under [tool.modinspect]."
    if key in _OPTIONS and key != "model":
        return f'{key} belongs to one model: models = [{{ target = "model.pt", {key} = ... }}].'
    if nearest := get_close_matches(key, known, n=1):
        return f"unknown key {typed!r}. Did you mean {nearest[0]!r}?"
    return f"unknown key {typed!r}. The keys here are {', '.join(sorted(known))}."
