"""What a training holds just after it has saved, or just after it has loaded."""

import os
import re
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import RandomSampler

from modinspect.facts import NotAsked, Place
from modinspect.facts.records import Digest, Moment, Restart, Resumption, Setting, Step
from modinspect.runtime.collectors.records import Records, as_setting, record
from modinspect.runtime.events import BeforeBackward
from modinspect.runtime.events.bus import on
from modinspect.runtime.model.randomness import python_random_state
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.digests import digest
from modinspect.runtime.watching.events import ModelCalled
from modinspect.runtime.watching.holdings import holdings
from modinspect.runtime.watching.loop import Loop, LoopCollector, from_loop
from modinspect.runtime.watching.optimizers import tensors_in
from modinspect.runtime.watching.rehearsal.events import CheckpointSaved, EpochBegan
from modinspect.runtime.watching.run_length import lightning_trainer
from modinspect.runtime.watching.scheduler_copy import schedulers_of
from modinspect.runtime.watching.wrapped import LOADING, READING, SCALING, WrappedRan
from modinspect.settings.length import STEPS

# Where a scheduler stands. The rest of its state is given to its constructor, or is the rate.
_POSITION = ("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter")
_IN_A_FOLDER = re.compile(r"optim.*|((diffusion_)?pytorch|adapter)_model.*|model.*\.safetensors")


class Restarts(LoopCollector):
    """It waits for a save if it has an `on_saved`, which returns the files that were written."""

    def start(self) -> None:
        self.records = self.using(Records)
        self.on_saved: Callable[[], list[str]] | None = None
        self.moments: list[Moment] = []
        self.earlier: list[Step] = []
        self.checkpoint: str | None = None
        self.was_cut = self.counts_epochs = self.shuffles_globally = False
        self.options: dict[str, bool] = {}
        self.loads: dict[str, Place | None] = {}
        self.restores: dict[str, Place] = {}
        self._saves: dict[str, int | None] = {}  # each path, with its inode
        self._called: list[nn.Module] = []
        self._begun: Moment | None = None
        self._scaler: Callable[[], Any] = lambda: None

    @on(CheckpointSaved)
    def saved(self, event: CheckpointSaved) -> None:
        if self.on_saved and event.path:
            self._saves[event.path] = _inode(event.path)
            self.counts_epochs |= _has_epoch(event.state)
            self.was_cut = any(each.was_cut for each in self.records.trained)
            self.earlier += self.records.steps
            self.records.begin(in_full=True)
            self.records.most, self._begun = STEPS, None

    @on(EpochBegan)
    def epoch_began(self, event: EpochBegan) -> None:
        loader = event.of.loader
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self.shuffles_globally = isinstance(sampler, RandomSampler) and sampler.generator is None

    @on(ModelCalled)
    def called(self, call: ModelCalled) -> None:
        if call.use.with_grad and self._is_due() and self._begun is None:
            self._begun = self._moment([call.use.model.root])

    @on(BeforeBackward)
    def passing(self, event: BeforeBackward) -> None:
        if not self._is_due():
            return
        if self.on_saved:  # only now is it sure that each file of the checkpoint is in its place
            self.checkpoint = _checkpoint_among(self._saves, self.on_saved())
            self.on_saved = None
        moment = self._begun or self._moment([m.root for m in self.loop.models.all])
        self.moments.append(moment)
        self._begun = None
        if len(self.moments) == 1:
            optimizers = [o for each in self.loop.optimizers.all if (o := each.optimizer())]
            moment.optimizer = dict(self._state_of(optimizers))
            moment.schedule = dict(_positions(optimizers))
            state = scaler.state_dict() if (scaler := self._scaler()) else {}
            keys = {"scale": "the scale", "_growth_tracker": "the count of steps since it changed"}
            moment.scaler = {keys[key]: float(state[key]) for key in keys if key in state}

    def _is_due(self) -> bool:
        has_begun = self.on_saved is None or bool(self._saves)
        # With several optimizers, the first step is surely over only once the second has begun.
        is_later = len(self.records.steps) >= min(2, max(1, len(self.loop.optimizers.all)))
        return has_begun and len(self.moments) <= is_later

    def _moment(self, called: list[nn.Module]) -> Moment:
        called = self._called = self._called or called  # the names follow them
        python, *numpy = python_random_state()
        states = {"Python": repr(python).encode(), "numpy": repr(numpy).encode()}
        states["torch"] = torch.get_rng_state().numpy().tobytes()
        for device in {p.device for model in called for p in model.parameters()}:
            if device.type not in ("cpu", "meta"):
                state = torch.get_device_module(device).get_rng_state(device)
                states[f"torch on {device}"] = state.numpy().tobytes()
        return Moment(
            tensors=holdings(called, self.loop.optimizers.held_now()),
            generators={name: zlib.crc32(state) for name, state in states.items()},
        )

    def _state_of(self, optimizers: list[Optimizer]) -> Iterator[tuple[str, Digest | Setting]]:
        for number, optimizer in enumerate(optimizers, start=1):
            owner = f"optimizer {number}" if optimizers[1:] else type(optimizer).__name__
            for at, tensor in enumerate(tensors_in(optimizer)):
                state = getattr(optimizer, "state", {}).get(tensor, {})
                name = self.records.name_of(tensor)
                name = f"tensor {at + 1}" if name.startswith("<") else name.partition(".")[2]
                for key, value in state.items():
                    is_many = isinstance(value, Tensor) and value.numel() > 1
                    if (found := digest(value) if is_many else as_setting(value)) is not None:
                        yield f"{owner}'s {key} of {name}", found

    @on(WrappedRan, *READING)
    def read(self, ran: WrappedRan) -> None:
        file = ran.args[0] if ran.args else ran.kwargs.get("f", ran.kwargs.get("filename"))
        if not isinstance(file, str | os.PathLike):
            file = getattr(file, "name", None) or getattr(file, "path", None)
        if isinstance(file, str | os.PathLike) and not self.loop.steps.passes:
            self.loads.setdefault(os.path.realpath(file), stack.user_place())

    @on(WrappedRan, LOADING, "torch.optim:Optimizer.load_state_dict")
    def restored(self, ran: WrappedRan) -> None:
        if not self.loop.steps.passes and (place := stack.user_place()):
            self._begun = None  # a model may have been tried before it was loaded
            self.restores["weights" if isinstance(ran.args[0], nn.Module) else "optimizer"] = place

    @on(WrappedRan, SCALING)
    def scaled(self, ran: WrappedRan) -> None:
        self._scaler = weakref.ref(ran.args[0])

    @on(WrappedRan, "argparse:ArgumentParser.parse_known_args")
    def parsed(self, ran: WrappedRan) -> None:
        for action in ran.args[0]._actions:
            is_text = action.type in (None, str) or "path" in repr(action.type).lower()
            is_flag = action.nargs == 0 and action.const is not False
            if is_flag or (is_text and not action.choices):
                self._note_option(action.option_strings, takes_path=action.nargs != 0)

    @on(WrappedRan, "click.core:Command.parse_args")
    def clicked(self, ran: WrappedRan) -> None:
        for option in ran.args[0].params:
            is_flag = getattr(option, "is_flag", False)
            if is_flag or option.type.name in ("text", "path", "file", "directory", "filename"):
                self._note_option(option.opts, takes_path=not is_flag)

    def _note_option(self, spellings: Any, *, takes_path: bool) -> None:
        for name in [each for each in spellings if re.match(r"--?resume", each)][:1]:
            self.options[name] = takes_path


def _positions(optimizers: list[Optimizer]) -> Iterator[tuple[str, Setting]]:
    for number, optimizer in enumerate(optimizers):
        own = schedulers_of(optimizer)
        parts = {id(part) for each in own for part in getattr(each, "_schedulers", ())}
        for scheduler in own:
            # The next rate of an ExponentialLR follows from the last, wherever it stands.
            if id(scheduler) in parts or type(scheduler) is lr_scheduler.ExponentialLR:
                continue
            waits = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
            if waits and lightning_trainer() is not None:
                continue  # Lightning restores it, but always saves before it has had the last score
            owner = type(scheduler).__name__ + f" of optimizer {number + 1}" * bool(number)
            for key in _POSITION[waits:]:
                if (value := as_setting(getattr(scheduler, key, None))) is not None:
                    yield f"{key} of {owner}", value


def _has_epoch(state: Any, depth: int = 0) -> bool:
    if not isinstance(state, Mapping) or depth > 1:
        return False
    return any(
        ("epoch" in str(key) and key != "last_epoch") or _has_epoch(value, depth + 1)
        for key, value in state.items()
    )


def _inode(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None


def _checkpoint_among(saves: dict[str, int | None], written: list[str]) -> str | None:
    """The fullest file that was saved, under the name that it has now, or else its folder."""
    inodes = set(saves.values())
    files = [path for path in saves if os.path.isfile(path)]
    files += [path for path in written if _inode(path) in inodes]
    if not (files := files or [path for path in written if os.path.isfile(path)]):
        return None
    fullest = max(map(os.path.getsize, files))
    full = [path for path in files if os.path.getsize(path) > 0.9 * fullest]
    file = min(full, key=lambda path: ("best" in (n := os.path.basename(path)), "last" not in n))
    folder = os.path.dirname(file)
    beside = [os.path.basename(path) for path in written if path.startswith(folder + os.sep)]
    return folder if _IN_A_FOLDER.fullmatch(os.path.basename(file)) and len(beside) > 1 else file


@from_loop
def restart(seen: Restarts) -> Restart:
    return Restart(
        record=record.make(seen.records),
        moments=seen.moments,
        earlier=seen.earlier,
        checkpoint=seen.checkpoint,
        was_cut=seen.was_cut,
        counts_epochs=seen.counts_epochs,
        shuffles_globally=seen.shuffles_globally,
        options=seen.options,
        loads=seen.loads,
        restores=seen.restores,
    )


@from_loop
def resumption(loop: Loop) -> Resumption:
    """No one run can tell. `jobs/resuming.py` gives this fact to the second of two."""
    raise NotAsked("it needs a second run: add --resume")
