"""From `--init` and a checkpoint's stored settings to the arguments of a class or function."""

import argparse
import copy
import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from modinspect.errors import InspectError
from modinspect.settings.assignments import assign_fields, check_names, nested
from modinspect.source import text_of

Builder = Callable[..., Any]

_SETTINGS_WORDS = "configs?|cfg|conf|args|opts?|options|h?params|hps"
SETTINGS_ARGUMENT = re.compile(rf"(\w+_)?({_SETTINGS_WORDS})")
SETTINGS_CLASS = re.compile(r"(Config|Configuration|Args|Arguments|Params|Settings|Options)$")
# These say where and how a model was trained. Taken over, they would download or need a GPU.
_OF_THE_TRAINING_RUN = re.compile(
    r"^_|^(devices?|gpus?|gpu_ids|(use_)?cuda|weights|resume)$|pretrained$|ckpt|checkpoint(_path)?$"
)
# The sections that hold a constructor's arguments and nothing else.
_WHOLE_CALLS = ("hyper_parameters", "model_args", "model_kwargs", "init_args")


class Fields(argparse.Namespace):
    """Settings for code that does not say whether it reads `args.size` or `args["size"]`."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def keys(self) -> Any:
        return vars(self).keys()

    def items(self) -> Any:
        return vars(self).items()


def call_with(function: Builder, init: Mapping[str, Any], spec: str) -> Any:
    """`init` may name the fields of an argument, as in `config.n_layer`."""
    if unfilled := [
        name for name, value in init.items() if isinstance(value, str) and value == "VALUE"
    ]:
        raise InspectError(f"--init {unfilled[0]}=VALUE: write the argument's value in its place.")
    arguments = nested(init)
    dotted = {name.partition(".")[0] for name in init if "." in name}
    parameters = _parameters(function)
    for name, parameter in parameters.items():
        given, kind = arguments.get(name), _settings_class(function, parameter)
        unset = name not in arguments and parameter.default is Parameter.empty
        if name in dotted or (kind and isinstance(given, dict)):
            arguments[name] = _settings(kind, _default(function, parameter), arguments[name])
        elif unset and kind and _fields_of(kind):
            arguments[name] = _settings(kind, None, {})
        elif isinstance(given, dict) and _takes_settings(function, parameter):
            arguments[name] = _settings(kind, parameter.default, given, as_dict=True)
    _check_call(function, arguments, spec)
    try:
        return function(**arguments)
    except AttributeError as error:
        holder = next((name for name, value in arguments.items() if value is error.obj), None)
        if not isinstance(error.obj, argparse.Namespace | SimpleNamespace) or holder is None:
            raise
        field = f"{holder}.{error.name}"
        raise InspectError(f"{spec} reads {field}. Give it with --init {field}=VALUE.") from error


def stored_init(
    function: Builder | None, sections: Mapping[str, Mapping[str, Any]], given: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """The first of a checkpoint's sections that fits the signature, and what it adds to `given`."""
    for key, section in sections.items():
        inner = section.get("model")  # a whole training config
        for settings in (inner, section) if isinstance(inner, dict) else (section,):
            usable = {
                name: value
                for name, value in settings.items()
                if str(name).isidentifier() and not _OF_THE_TRAINING_RUN.search(name)
            }
            if function and (init := _fitting(function, usable, whole=key in _WHOLE_CALLS)):
                left = (n for n in init if n not in given and n.partition(".")[0] not in given)
                return key, {name: init[name] for name in left}
    return "", {}


def required(function: Builder) -> list[str]:
    """The arguments that have no default."""
    return [name for name, p in _parameters(function).items() if p.default is Parameter.empty]


def defaults_of(function: Builder) -> dict[str, Any]:
    """Of all that `--init` can change."""
    defaults: dict[str, Any] = {}
    for name, parameter in _parameters(function).items():
        defaults[name] = parameter.default
        if kind := _settings_class(function, parameter):
            with suppress(Exception):  # it has fields with no default
                settings = _settings(kind, parameter.default, {})
                defaults |= {f"{name}.{f}": getattr(settings, f, None) for f in _fields_of(kind)}
    return defaults


def _fitting(function: Builder, settings: dict[str, Any], *, whole: bool) -> dict[str, Any]:
    init: dict[str, Any] = {}
    parameters = _parameters(function)
    for name, parameter in parameters.items():
        value = settings.get(name)
        if _takes_settings(function, parameter):
            fields = value if isinstance(value, dict) else settings
            known = _fields_of(_settings_class(function, parameter))
            if known or fields is value or parameter.default is Parameter.empty:
                init |= {f"{name}.{f}": v for f, v in fields.items() if f in known or not known}
        elif name in settings and not (isinstance(value, dict) and "_target_" in value):
            init[name] = value
    if whole and not any("." in name for name in init) and _takes_any_keyword(function):
        return settings
    return init


def _default(function: Builder, parameter: Parameter) -> Any:
    """The argument's default, or what the class offers as one, as in `get_default_config()`."""
    makers = (getattr(function, f"{get}default_{parameter.name}", None) for get in ("get_", ""))
    maker = next(filter(callable, makers), None)
    if maker is None or _parameters(maker) or parameter.default is not Parameter.empty:
        return parameter.default
    return maker()


def _settings(
    kind: type | None, default: Any, fields: dict[str, Any], as_dict: bool = False
) -> Any:
    """An object of the class, or a copy of the argument's default, with these fields."""
    if dataclasses.is_dataclass(default) and not isinstance(default, type):
        check_names(fields, _fields_of(type(default)), type(default).__name__)
        return dataclasses.replace(default, **_with_inner_settings(type(default), fields))
    if isinstance(default, dict):
        return default | fields
    if default is not Parameter.empty and hasattr(default, "__dict__") and not callable(default):
        assign_fields(changed := copy.deepcopy(default), fields)
        return changed
    if kind is None and as_dict:
        return fields
    if kind is None or kind in (argparse.Namespace, SimpleNamespace):
        inner = {n: _settings(kind, None, v) for n, v in fields.items() if isinstance(v, dict)}
        return (kind or Fields)(**fields | inner)
    if issubclass(kind, Mapping):
        return typing.cast(Any, kind)(fields)
    if known := _fields_of(kind):
        check_names((name for name in fields if not hasattr(kind, name)), known, kind.__name__)
    return kind(**_with_inner_settings(kind, fields))


def _with_inner_settings(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    hints = _hints(kind)
    inner = {
        name: _settings(cls, getattr(kind, name, None), value)
        for name, value in fields.items()
        if isinstance(value, dict) and (cls := _class_in(hints.get(name))) and _fields_of(cls)
    }
    return fields | inner


def _settings_class(function: Builder, parameter: Parameter) -> type | None:
    """The class of settings that the argument takes, if anything tells."""
    is_named_so = SETTINGS_ARGUMENT.fullmatch(parameter.name)
    stated = getattr(function, "config_class", None)  # as Hugging Face's models have
    if parameter.name == "config" and isinstance(stated, type):
        return stated
    target = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    if cls := _class_in(_hints(target).get(parameter.name)):
        is_settings = is_named_so or dataclasses.is_dataclass(cls) or cls is argparse.Namespace
        return cls if is_settings or SETTINGS_CLASS.search(cls.__name__) else None
    if dataclasses.is_dataclass(parameter.default):
        return type(parameter.default)
    if not is_named_so:
        return None
    # `def __init__(self, config)`, with the class of that config defined beside it.
    beside = [
        value
        for name, value in getattr(target, "__globals__", {}).items()
        if isinstance(value, type) and SETTINGS_CLASS.search(name) and _fields_of(value)
    ]
    starts = (getattr(function, "__name__", "Model"), "Model")
    named = [cls for start in starts for cls in beside if cls.__name__.startswith(start)]
    only = beside if len(beside) == 1 and "Train" not in beside[0].__name__ else []
    return next(iter(named or only), None)


def _takes_settings(function: Builder, parameter: Parameter) -> bool:
    return bool(SETTINGS_ARGUMENT.fullmatch(parameter.name) or _settings_class(function, parameter))


def _fields_of(kind: type | None) -> list[str]:
    """Empty for a class that takes any field."""
    if kind is None or issubclass(kind, Mapping | argparse.Namespace | SimpleNamespace):
        return []
    names = list(_parameters(kind))
    if _takes_any_keyword(kind):
        with suppress(Exception):
            names += [*vars(kind()), *getattr(kind, "attribute_map", ())]
        code = getattr(kind.__init__, "__code__", None)
        if code and not hasattr(kind, "attribute_map"):
            # It keeps whatever it is given, so its fields are those that the code beside it reads.
            names += re.findall(rf"\b(?:{_SETTINGS_WORDS})\.(\w+)", text_of(code.co_filename))
    return list(dict.fromkeys(names))


def _class_in(annotation: Any) -> type | None:
    """`Config` for `Config` and for `Config | None`, and `dict` for `dict[str, int]`."""
    origin = typing.get_origin(annotation)
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return dict
    choices = typing.get_args(annotation) if "Union" in str(origin) else (annotation,)
    return next((c for c in choices if isinstance(c, type) and c not in (Any, type(None))), None)


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):  # a name that is imported only for type checkers
        return dict(getattr(owner, "__annotations__", {}))


def _signature(function: Builder) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # it is written in C, and may take anything
        return inspect.signature(lambda **anything: None)


def _parameters(function: Builder) -> dict[str, Parameter]:
    parameters = _signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _takes_any_keyword(function: Builder) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in _signature(function).parameters.values())


def _check_call(function: Builder, arguments: dict[str, Any], spec: str) -> None:
    signature = _signature(function)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        holders = (n for n, p in _parameters(function).items() if _takes_settings(function, p))
        fields = "".join(f", and the fields of {n} with --init {n}.NAME=VALUE" for n in holders)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        raise InspectError(
            f"Cannot build {spec}{inspect.Signature(bare)}: {error}.\n"
            f"Pass arguments with --init NAME=VALUE{fields}."
        ) from error
