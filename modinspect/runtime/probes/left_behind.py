"""What `.to(device)` left on the CPU, told from the function that failed on it."""

import re
from traceback import walk_tb

from torch import Tensor, nn

from modinspect.facts.strays import ReadStrays, Stray
from modinspect.runtime.events.functions import Functions
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.model.tree import Tree, own_tensors, type_name
from modinspect.runtime.probes.attributes import Attributes
from modinspect.source import text_at


def left_behind(tree: Tree, error: BaseException | None) -> ReadStrays:
    """Empty unless the error came from a function that was given tensors of two devices."""
    steps = list(walk_tb(error.__traceback__)) if isinstance(error, RuntimeError) else []
    calls = [f.f_locals for f, _ in steps if f.f_code is Functions.__torch_function__.__code__]
    given = tensors_among(*calls[-1]["args"], *calls[-1]["kwargs"].values()) if calls else []
    on_cpu = {id(tensor): tensor for tensor in given if tensor.is_cpu and tensor.dim()}
    if not on_cpu or all(tensor.is_cpu for tensor in given):
        return ReadStrays(())
    selves = [frame.f_locals.get("self") for frame, _ in steps]
    attributes, found = Attributes(tree), []
    # The function may have been given a slice of the attribute, or something computed from it.
    lines = [
        (tree.fqn(holder), text_at(frame.f_code.co_filename, line))
        for holder, (frame, line) in zip(selves, steps, strict=True)
        if id(holder) in tree.names
    ]
    for held, *_ in attributes.tensors.values():
        name, owner, tensor = held
        read = rf"self\.{re.escape(name.removeprefix(owner).lstrip('.'))}\b(?!\.(to|cuda|type_as))"
        is_named = any(fqn == owner and re.search(read, text) for fqn, text in lines)
        if _is_plain_on_cpu(tensor) and (id(tensor) in on_cpu or is_named):
            found.append(held.stray())
    made = on_cpu.keys() - attributes.accounted
    for layer in [each for each in selves if isinstance(each, nn.Module) and lines][-1:]:
        if not made.isdisjoint(map(id, own_tensors(layer))):
            name = f"<{type_name(layer)}>"
            found.append(Stray(name=name, owner=lines[-1][0], kind="module", how="nowhere"))
    return ReadStrays(tuple(found))


def _is_plain_on_cpu(tensor: Tensor) -> bool:
    """A Parameter is reported whether forward reads it or not."""
    return tensor.is_cpu and tensor.dim() > 0 and not isinstance(tensor, nn.Parameter)
