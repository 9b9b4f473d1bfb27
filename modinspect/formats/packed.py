"""The weights that quantized layers keep in C++ objects, named as they are in a live model."""

from typing import Any

from modinspect.formats.inert import Object
from modinspect.formats.rebuild import is_tensor

_CUSTOM_CLASS = "__torch__.torch.classes."


def is_packed(node: Any) -> bool:
    return type(node) is Object and (
        node.maker == "torch.ScriptObject" or node.maker.startswith(_CUSTOM_CLASS)
    )


def unpack(node: Object) -> dict[str, Any]:
    """The tensors of a C++ object. Those of a class that is not known here are under `state`."""
    match state := _state(node):
        case ("2", [_, weight], [bias]) | (3, _, [_, weight, bias]):  # after its settings
            return {"weight": weight, "bias": bias}
        case (weight, bias) if is_tensor(weight):
            return {"weight": weight, "bias": bias}
        case (1, [weight], _, _):
            return {"weight": weight}
        case (str(), [bias_ih, bias_hh], _, _, [Object() as ih, Object() as hh]):
            weights = {"weight_ih": _first(ih), "weight_hh": _first(hh)}
            return weights | {"bias_ih": bias_ih, "bias_hh": bias_hh}
    return {"state": state}


def convolution(node: Object) -> dict[str, Any] | None:
    """A quantized convolution pickles itself as a tuple of settings, weight and bias."""
    if ".quantized." not in node.maker or type(node.state) is not tuple or is_packed(node):
        return None
    names = ("_packed_params.weight", "_packed_params.bias")
    return dict(zip(names, filter(is_tensor, node.state[:20]), strict=False)) or None


def _state(node: Object) -> Any:
    """Python's pickle adds the name of the class."""
    match node:
        case Object(maker="torch.ScriptObject", state=(state, str())):
            return state
    return node.state


def _first(layer: Object) -> Any:
    state = _state(layer)
    return state[0] if type(state) is tuple and state else None
