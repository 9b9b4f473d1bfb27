"""Saying that weights will not fit, before the operating system ends the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from modinspect.errors import InspectError

_ADVICE = "Use --fake to work from shapes alone."


def memory_bytes() -> int | None:
    """The machine's memory, or the container's limit."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def require_room(weight_bytes: int) -> None:
    limit = memory_bytes()
    if limit is not None and weight_bytes > limit:
        raise InspectError(
            f"The weights take {weight_bytes / 1e9:,.1f} GB, "
            f"and this machine has {limit / 1e9:,.1f} GB of memory. {_ADVICE}"
        )


@contextmanager
def stop_before_memory_runs_out() -> Iterator[None]:
    """Code does not tell its size beforehand, so its parameters are counted as they are made."""
    limit, sizes = memory_bytes(), dict[int, int]()
    total = 0
    message = f"The model's weights do not fit in this machine's memory. {_ADVICE}"

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        if type(parameter) is nn.Parameter and parameter.is_cpu and not is_lazy(parameter):
            size = parameter.numel() * parameter.element_size()
            total += size - sizes.get(id(parameter), 0)
            sizes[id(parameter)] = size
            if limit is not None and total > 0.8 * limit:
                raise InspectError(message)

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        raise InspectError(message) from error
