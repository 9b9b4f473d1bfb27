"""The arguments that a model's method takes, in Python or in TorchScript."""

import inspect
import re
from typing import Any, Literal

from msgspec import Struct
from torch import jit, nn

from modinspect.runtime import private
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.tree import is_cpp

Kind = Literal[
    "tensor", "tensors", "dict", "dicts", "tuple", "int", "float", "bool", "none", "other"
]

_HOLDS_TENSORS = ("tensor", "tensors", "dict", "dicts")
_KINDS: dict[str, Kind] = {
    r"(list|Sequence)\[(dict|Mapping)": "dicts",
    r"(list|Sequence)\[Tensor\]$": "tensors",
    r"(dict|Mapping|OrderedDict)\b(?!.*\| ?Tensor$)": "dict",
    r"tuple\[\w*Tensor": "tuple",
    r"(?!tuple|list).*(Tensor|\bAny\b)|(Float|Int|Bool|Shaped)\d*\[": "tensor",
    r"int$": "int",
    r"float$|int \| float$": "float",
    r"bool$": "bool",
}


class Argument(Struct, frozen=True):
    name: str
    kind: Kind
    required: bool
    keyword_only: bool = False
    may_be_tensor: bool = True  # of an optional one: its default is None, and its type fits
    is_switch: bool = False  # its default is a bool or a string, which may choose a branch


class Signature(Struct, frozen=True):
    text: str
    arguments: tuple[Argument, ...]
    more_positional: bool = False
    more_keywords: bool = False

    def positional(self) -> list[str]:
        return [argument.name for argument in self.arguments if not argument.keyword_only]

    def name_all(self, inputs: Inputs) -> dict[str, Any]:
        """Arguments by name. Those for `*args` are named by their position."""
        names = self.positional()
        names += [str(index) for index in range(len(names), len(inputs.args))]
        return dict(zip(names, inputs.args, strict=False)) | inputs.kwargs

    def arrange(self, named: dict[str, Any]) -> Inputs:
        """By position as far as there is no gap, as most callers would pass them."""
        rest, args = dict(named), list[Any]()
        names = self.positional()
        while (name := names[len(args)] if len(args) < len(names) else str(len(args))) in rest:
            args.append(rest.pop(name))
        return Inputs(args=tuple(args), kwargs=rest)


def signature_of(root: nn.Module, method: str) -> Signature:
    if isinstance(root, jit.ScriptModule):
        arguments = private.script_method(root, method).schema.arguments[1:]
        described = ", ".join(f"{argument.name}: {argument.type}" for argument in arguments)
        return Signature(f"{method}({described})", tuple(map(_script_argument, arguments)))
    if is_cpp(root):
        return _pybind_signature(getattr(root, method).__doc__ or "", method)
    try:
        python = getattr(root, "forward_signature", None) or inspect.signature(
            getattr(root, method)
        )
    except ValueError:
        return Signature(f"{method}(...)", (), more_positional=True, more_keywords=True)
    parameters = python.parameters.values()
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    bare = python.replace(
        parameters=[p.replace(annotation=p.empty) for p in parameters],
        return_annotation=python.empty,
    )
    return Signature(
        f"{method}{bare}",
        tuple(map(_python_argument, plain)),
        more_positional=any(p.kind is p.VAR_POSITIONAL for p in parameters),
        more_keywords=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def _python_argument(parameter: inspect.Parameter) -> Argument:
    annotation = parameter.annotation
    plain = isinstance(annotation, type)
    text = (
        "Tensor" if annotation is parameter.empty else annotation.__name__ if plain else annotation
    )
    kind = _kind(str(text), is_class=not isinstance(annotation, str))
    return Argument(
        parameter.name,
        kind,
        required=parameter.default is parameter.empty,
        keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
        may_be_tensor=kind in _HOLDS_TENSORS and parameter.default is None,
        is_switch=isinstance(parameter.default, bool | str),
    )


def _script_argument(argument: Any) -> Argument:
    kind = _kind(str(argument.type))
    return Argument(
        argument.name,
        kind,
        required=not argument.has_default_value(),
        keyword_only=argument.kwarg_only,
        may_be_tensor=kind in _HOLDS_TENSORS,
    )


def _pybind_signature(doc: str, method: str) -> Signature:
    """pybind11 describes a function only in its docstring, and takes arguments by position."""
    kinds = re.findall(r"\barg\d+: ([^,)]+)", doc.partition("\n")[0])
    arguments = tuple(Argument(str(n), _kind(kind), required=True) for n, kind in enumerate(kinds))
    return Signature(f"{method}({', '.join(kinds)})", arguments, more_positional=True)


def _kind(annotation: str, *, is_class: bool = True) -> Kind:
    text = re.sub(r"\b(\w+\.)+|'", "", annotation)
    optional = re.fullmatch(r"Optional\[(.*)\]|(.*) \| None|None \| (.*)", text)
    text = next(filter(None, optional.groups())) if optional else text
    kinds = (kind for pattern, kind in _KINDS.items() if re.match(pattern, text, re.IGNORECASE))
    # In an annotation that was left as text, a library's own name is mostly its alias for a tensor.
    is_alias = not is_class and re.fullmatch(r"[A-Z]\w*", text) and not optional
    return next(kinds, "tensor" if is_alias else "none" if optional else "other")
