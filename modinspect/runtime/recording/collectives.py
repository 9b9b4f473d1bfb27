"""Seeing each collective just before it starts.

A kernel of our own is registered for each operator. Unlike a dispatch mode, it costs other
operators nothing, so it can stay while a model is built or timed, and it sees every thread.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from modinspect.runtime.model.nested import all_tensors
from modinspect.runtime.private import distributed as private
from modinspect.runtime.private.operators import schema


class Request(NamedTuple):
    name: str
    bytes: int  # of the whole tensor: what is gathered, or reduced before it is scattered
    group: Any


Listener = Callable[[Request], None]

# (name, the argument that has the size, whether that is only one rank's part) -> operators
_OPERATORS: dict[str, dict[tuple[str, int | None, bool], str]] = {
    "c10d": {
        ("all-gather", 0, False): "allgather_ _allgather_base_ allgather_coalesced_ "
        "allgather_into_tensor_coalesced_",
        ("reduce-scatter", 1, False): "reduce_scatter_ _reduce_scatter_base_ "
        "reduce_scatter_tensor_coalesced_",
        ("all-reduce", 0, False): "allreduce_ allreduce_coalesced_",
        ("all-to-all", 1, False): "alltoall_ alltoall_base_",
        ("broadcast", 0, False): "broadcast_",
        ("reduce", 0, False): "reduce_",
        ("gather", 1, True): "gather_",
        ("scatter", 0, True): "scatter_",
        ("barrier", None, False): "barrier monitored_barrier_",
        ("send", 0, False): "send",
        ("receive", 0, False): "recv_ recv_any_source_",
    },
    # These call the ones above, except on fake tensors.
    "_c10d_functional": {
        ("all-gather", 0, True): "all_gather_into_tensor all_gather_into_tensor_out "
        "all_gather_into_tensor_coalesced",
        ("reduce-scatter", 0, False): "reduce_scatter_tensor reduce_scatter_tensor_out "
        "reduce_scatter_tensor_coalesced",
        ("all-reduce", 0, False): "all_reduce all_reduce_ all_reduce_coalesced "
        "all_reduce_coalesced_",
        ("all-to-all", 0, False): "all_to_all_single",
        ("broadcast", 0, False): "broadcast broadcast_",
    },
}

_listeners: list[Listener] = []
_inside = threading.local()


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """The latest listener is told first. One that raises stops the collective from starting."""
    with ExitStack() as stack:
        if not _listeners:
            for namespace in _OPERATORS:
                stack.callback(private.unregister, _register(namespace))
        _listeners.insert(0, listener)
        stack.callback(_listeners.remove, listener)
        yield


def _register(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    for how, names in _OPERATORS[namespace].items():
        for name in names.split():
            if packet := getattr(getattr(torch.ops, namespace), name, None):
                kernel = _kernel(packet.default, *how)
                library.impl(name, kernel, private.KEY_ABOVE_BACKENDS, with_keyset=True)
    return library


def _kernel(operator: Any, name: str, sized: int | None, one_part: bool) -> Callable[..., Any]:
    backends = private.keys_of_backends()
    arguments = [argument.name for argument in schema(operator).arguments]
    functional = "group_name" in arguments
    group_at = arguments.index("group_name" if functional else "process_group")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_inside, "collective", False):
            return operator.redispatch(keys & backends, *args, **kwargs)
        group = _process_group(args[group_at])
        tensors = all_tensors(args[sized]) if sized is not None else []
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        for listener in _listeners:
            listener(Request(name, size * group.size() if one_part else size, group))
        if operator is torch.ops.c10d.allreduce_.default and _is_pretended(group, keys):
            # DDP needs the result from the future, which torch's stand-ins leave empty.
            return tensors, private.finished_work(tensors)
        _inside.collective = True
        try:
            return operator.redispatch(keys & backends, *args, **kwargs)
        finally:
            _inside.collective = False

    return kernel


def _process_group(given: Any) -> Any:
    if isinstance(given, str):
        return private.group_named(given)
    return dist.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def _is_pretended(group: Any, keys: Any) -> bool:
    return bool(keys.has(torch.DispatchKey.Meta)) or dist.get_backend(group) == "fake"
