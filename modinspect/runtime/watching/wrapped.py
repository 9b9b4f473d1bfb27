"""The functions that no hook or mode sees. Each is wrapped once, however many listen to it.

To listen, name the function with its module: `@on(WrappedRan, "torch.nn:Module.state_dict")`.
"""

from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

from msgspec import Struct

from modinspect.patching import Patches
from modinspect.runtime import private
from modinspect.runtime.events.bus import Bus
from modinspect.runtime.model.capture import is_capturing

READING = ("torch:load", "safetensors.torch:load_file")
LOADING = "torch.nn:Module.load_state_dict"
SCALING = "torch.amp:GradScaler.scale"


class WrappedRan(Struct):
    """It has returned or raised. A method's first argument is its object."""

    function: Callable[..., Any]  # without the wrapper
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    raised: type[BaseException] | None = None


def wrap_subscribed(bus: Bus, patches: Patches) -> None:
    """A library's function is wrapped when the script imports it."""

    def call(topic: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        event = WrappedRan(function, args, kwargs)
        try:
            event.result = function(*args, **kwargs)
        except BaseException as error:
            event.raised = type(error)
            raise
        finally:
            if not is_capturing():
                with private.unwatched():
                    bus.send(event, topic)
        return event.result

    def wrap(topic: str, module: ModuleType) -> None:
        *owners, name = topic.partition(":")[2].split(".")
        patches.around(reduce(getattr, owners, module), name, partial(call, topic))

    for topic in [each for each in bus.handlers if isinstance(each, str) and ":" in each]:
        patches.on_import(topic.partition(":")[0], partial(wrap, topic))
