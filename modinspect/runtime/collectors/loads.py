"""Each load of weights into a module: what it filled, and what it left on either side."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from modinspect.facts import Place
from modinspect.facts.loads import How, Load, Shapes
from modinspect.names import join
from modinspect.runtime import private
from modinspect.runtime.events import BeforeBackward, FunctionRan
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.nested import tensors_among
from modinspect.runtime.model.tree import type_name
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.events import AfterUpdate
from modinspect.runtime.watching.loop import LoopCollector, from_loop
from modinspect.runtime.watching.memory import MOVING, ByMemory, Slot, address, slots_of
from modinspect.runtime.watching.wrapped import LOADING, READING, WrappedRan

# These fill a model without `load_state_dict`.
_PRETRAINED = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}
_MOST_ITEMS = 10_000  # a larger dict is data
_FILLING = LOADING.partition(":")[2]
_LOOKING = ("size", "shape", "dim", "numel", "dtype", "device")


class WeightsLoaded(Struct):
    """The event that `Loads` sends."""

    filled: list[Slot]
    unchanged: list[Tensor]  # the given tensors that were the module's own
    module: nn.Module
    place: Place | None


class _Offer:
    """A tensor of a checkpoint, which may be gone by the end."""

    def __init__(self, tensor: Tensor | None) -> None:
        self.shape = None if tensor is None else tuple(tensor.shape)
        self.address = 0 if tensor is None else address(tensor)
        self.was_taken = False


_Sections = dict[str, dict[str, _Offer]]


class _Partial(Struct):
    module: weakref.ref[nn.Module]
    type: str
    filled: Shapes
    missing: Shapes
    offered: _Sections
    how: How


class Loads(LoopCollector):
    def start(self) -> None:
        self.partial: dict[Place | None, _Partial] = {}
        self.ever_filled: set[int] = set()  # the ids of parameters
        self._waiting: ByMemory[tuple[Shapes, str]] = ByMemory()
        self._offers = WeakIdKeyDictionary()
        self._last_file: _Sections = {}
        self._read_at: Place | None = None
        for name, base in _PRETRAINED.items():
            self.loop.patches.on_import(name, partial(self._follow_pretrained, base))

    @on(FunctionRan, "copy_", "set data")
    def copied(self, ran: FunctionRan) -> None:
        """A script may fill by hand what the load has left."""
        if self._waiting and not (ran.name == "set data" and stack.is_running(MOVING)):
            for missing, name in self._waiting.pop(ran.args[0]):
                missing.pop(name, None)

    @on(FunctionRan)
    def ran(self, ran: FunctionRan) -> None:
        """What a script does with a file's tensors by hand cannot be followed."""
        if self._last_file and ran.name not in _LOOKING:
            given = tensors_among(*ran.args, *ran.kwargs.values())
            if any(t in self._offers for t in given) and not stack.is_running(_FILLING):
                self._last_file = {}

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        """A file may have been read and then forgotten, as in `model.state_dict().update(file)`."""
        file, self._last_file = self._last_file, {}
        if file and not (self.ever_filled or self.partial or self.loop.steps.passes):
            offered = {offer.address for section in file.values() for offer in section.values()}
            for use in self.loop.running_pass.uses[:1] if self.loop.running_pass else ():
                parameters = _parameters(use.model.root)
                if offered.isdisjoint(map(address, parameters.values())):
                    self._record(use.model.root, parameters, file, [], "forgotten")

    @on(AfterUpdate)
    def updated(self, event: AfterUpdate) -> None:
        """What is copied into a weight once it has trained, such as an average, mends nothing."""
        for tensor in event.tracked.tensors() if self._waiting and event.tracked.steps == 1 else ():
            self._waiting.pop(tensor)

    @on(WrappedRan, *READING)
    def read(self, ran: WrappedRan) -> None:
        sections = self._sections(ran.result)
        if any("weight" in key for section in sections.values() for key in section):
            self._last_file, self._read_at = sections, stack.user_place()

    def _sections(self, content: Any) -> _Sections:
        found: _Sections = {}
        for section, key, tensor in _tensors_in(content):
            offer = _Offer(tensor)
            if not isinstance(tensor, nn.Parameter):  # see Slot
                offer = self._offers.setdefault(tensor, offer)
            found.setdefault(section, {})[key] = offer
        return found

    @on(WrappedRan, LOADING)
    def loaded(self, ran: WrappedRan) -> None:
        if ran.raised and not issubclass(ran.raised, RuntimeError):
            return  # it was given no state dict
        module, result = ran.args[0], ran.result
        state = ran.args[1] if ran.args[1:] else ran.kwargs["state_dict"]
        parameters = _parameters(module)
        given = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        # As after `own = model.state_dict(); own.update(those that match)`.
        own = {
            name: given[name]
            for name, tensor in parameters.items()
            if name in given and address(tensor) and address(tensor) == address(given[name])
            if given[name] not in self._offers
        }
        if result is None:
            fit = (n for n, t in parameters.items() if n in given and given[n].shape == t.shape)
            left, refused = parameters.keys() - set(fit), given.keys() - parameters.keys()
        else:
            left, refused = set(result.missing_keys), set(result.unexpected_keys)
        left |= own.keys()
        if not left and self.loop.steps.passes and not self._last_file:
            return  # such as a target network's, in every step
        taken = [t for key, t in given.items() if key not in refused and key not in left]
        offered = self._sections({key: value for key, value in state.items() if key not in own})
        for tensor in taken:
            if offer := self._offers.get(tensor):
                offer.was_taken = True
        # The script may have dropped the keys that do not match. The file still has them.
        if parameters.keys() <= left and not refused:
            offered = self._last_file
        elif not refused:
            # A script that renames the keys has dropped the others on purpose.
            named = {(key, self._offers.get(given[key])) for key in given.keys() - left}
            files = (keys for keys in self._last_file.values() if named & keys.items())
            offered = {"": next(files, {})}
            self._last_file = self._last_file if offered[""] else {}
        self._record(module, left, offered, list(own.values()), "loaded" if result else "raised")

    def _follow_pretrained(self, base: str, library: ModuleType) -> None:
        self.loop.patches.around(getattr(library, base), "from_pretrained", self._building)

    def _building(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model, report = build(*args, **kwargs | {"output_loading_info": True})
        with private.unwatched():
            self.guarded(self._built)(model, report)
        return (model, report) if kwargs.get("output_loading_info") else model

    def _built(self, model: nn.Module, report: Mapping[str, Any]) -> None:
        resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
        offered = {key: _Offer(None) for key in sorted(report["unexpected_keys"])}
        self._record(model, {*report["missing_keys"], *resized}, {"": offered}, [], "loaded")

    def _record(
        self,
        module: nn.Module,
        left: Collection[str],
        offered: _Sections,
        unchanged: list[Tensor],
        how: How,
    ) -> None:
        parameters = slots_of(module)
        place = self._read_at if how == "forgotten" else stack.user_place()
        filled = {name: slot for name, slot in parameters.items() if name not in left}
        tied = {slot.key for slot in filled.values()}
        self.ever_filled |= tied
        missing: Shapes = {n: tuple(s.shape) for n, s in parameters.items() if s.key not in tied}
        if missing and any(offered.values()):
            shapes: Shapes = {name: tuple(slot.shape) for name, slot in filled.items()}
            self.partial[place] = _Partial(
                weakref.ref(module), type_name(module), shapes, missing, offered, how
            )
            for name in missing:
                self._waiting.add(parameters[name], (missing, name))
        self.bus.send(WeightsLoaded([*filled.values()], unchanged, module, place))


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: t for name, slot in slots_of(module).items() if (t := slot()) is not None}


def _tensors_in(content: Any, section: str = "") -> Iterator[tuple[str, str, Tensor]]:
    items = islice(content.items(), _MOST_ITEMS) if isinstance(content, dict) else ()
    for key, value in items:
        if isinstance(key, str) and isinstance(value, Tensor):
            if not (value.is_nested or nn.parameter.is_lazy(value)):
                yield section, key, value
        elif isinstance(key, str) and "." not in section:
            yield from _tensors_in(value, join(section, key or "?"))


@from_loop
def loads(seen: Loads) -> tuple[Load, ...]:
    used = {key for model in seen.loop.titles for key in model.tree.names}
    return tuple(
        Load(
            place=place,
            module=each.type,
            filled=each.filled,
            missing=each.missing,
            spare={
                section: {key: offer.shape for key, offer in offers.items() if not offer.was_taken}
                for section, offers in each.offered.items()
            },
            is_used_elsewhere=any(o.was_taken for s in each.offered.values() for o in s.values()),
            how=each.how,
        )
        for place, each in seen.partial.items()
        # After an error, a script may build another model and try again.
        if each.missing and (each.how != "raised" or id(each.module()) in used)
    )
