"""Following the script's passes over its loaders: what each is for, and which epoch it is."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from msgspec import field
from torch import Tensor, nn
from torch.utils.data import DataLoader

from modinspect.facts import Place
from modinspect.report.loop import Stage
from modinspect.runtime import private
from modinspect.runtime.events.bus import Bus
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.backward import Pass
from modinspect.runtime.watching.events import AfterBackward, AfterUpdate, ModelCalled
from modinspect.runtime.watching.optimizers import Optimizers
from modinspect.runtime.watching.rehearsal import consumers, taps
from modinspect.runtime.watching.rehearsal.cadence import Cadence, cadence_of, size_of
from modinspect.runtime.watching.rehearsal.events import (
    BatchDrawn,
    CheckpointSaved,
    EpochBegan,
    LoaderPass,
    PassBegan,
    PassEnded,
)
from modinspect.runtime.watching.rehearsal.trainers import Switch, switch_for
from modinspect.runtime.watching.steps import Count, Steps
from modinspect.runtime.watching.uses import Use


class Followed(LoaderPass, kw_only=True):
    """A pass, with what only the rehearsal needs."""

    source: Callable[[], Any]  # the script's iterator, while it is alive
    route: int  # stands for the calls that led to its first batch
    since: Count  # the steps before it
    asked: list[consumers.Asker] = field(default_factory=list)
    loop: object = None  # the line that takes its batches, once a model has used one
    switch: Switch | None = None
    can_end: bool = False  # whether its consumer can stand an early end
    is_cycled: bool = False
    is_over: bool = False  # it gives no more batches, though a prefetcher may still hold some
    samples: int = 0
    used_at: int = 0  # `batches`, when a model was last called
    updated_at: int = 0  # and when a weight was last updated
    period: int = 0  # the batches of the last update
    may_train: bool = False  # a model has been called in train mode, with gradients
    scores_trainee: bool = False  # a model that an optimizer holds has been called


class Direction(Protocol):
    def asked(self, followed: Followed) -> None:
        """A batch is asked for. This may cut the pass, or stop the script."""

    def used(self, followed: Followed) -> None:
        """A model is called for the first time since the pass gave a batch."""


class Passes:
    """It changes nothing by itself: only a `director` cuts."""

    def __init__(self, bus: Bus, steps: Steps, optimizers: Optimizers) -> None:
        bus.subscribe(ModelCalled, self._called)
        bus.subscribe(AfterBackward, self._after_backward)
        bus.subscribe(AfterUpdate, self._updated)
        self.steps, self._optimizers = steps, optimizers
        self._send, self._blame = bus.send, bus.recorder.blame_observer
        self.director: Direction | None = None
        self.epoch = 0
        self.open: list[Followed] = []
        self.current: list[Followed] = []  # those whose batches the script is working on
        self.cadence: Cadence | None = None
        self.seen: dict[Stage, dict[int, int]] = {}  # for each epoch, the steps taken by then
        self.steps_in_epoch: int | None = None  # of a whole one
        self.could_cut = False  # whether any pass that trained could be
        self._loops: set[object] = set()  # that have trained in this epoch
        # For each route, its passes: the id of the data set, and the loop if it trained.
        self._routes: defaultdict[int, list[tuple[int, object]]] = defaultdict(list)
        self._fed: weakref.WeakKeyDictionary[Use, list[Followed]] = weakref.WeakKeyDictionary()
        self._built: weakref.WeakKeyDictionary[Any, Place | None] = weakref.WeakKeyDictionary()
        self._shapes: set[tuple[int, ...]] = set()  # of the weights that were trained
        self._thread: int | None = None
        self._is_fetching = self._was_used = False
        self._sampled: tuple[int, Any] = (0, None)

    @contextmanager
    def following(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with taps.listening(self):
                yield
        finally:
            self._thread = None
            self._end(self.open)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """For our own work inside the script's calls, which gets none of our errors."""
        try:
            with private.unwatched():
                yield
        except Exception as error:
            self._blame(error)

    def feeding(self, use: Use) -> list[Followed]:
        """The passes whose batches the script was working on when it made this call."""
        return self._fed.get(use, [])

    def _called(self, call: ModelCalled) -> None:
        use = call.use
        if self._is_fetching or threading.get_ident() != self._thread:
            return  # a data set or a collate function may call a model too
        self._was_used = True
        self._fed[use] = self.current = [each for each in self.current if each.source()]
        for followed in self.current:
            followed.may_train |= use.with_grad and use.training
            if not self.steps.passes and followed.used_at != followed.batches:
                weights = map(id, use.model.parameters().values())
                followed.scores_trainee |= not self._optimizers.held_now().isdisjoint(weights)
            self._use(followed)
        run = use.model.trace.run if use.model.trace else None
        if run and run.backward and not self.starts_epoch() and self._validates(use, run.mode):
            self._note("validation")

    def _validates(self, use: Use, trained_in: str | None) -> bool:
        """Acting, and sampling from a generator, also go without gradients, but in train mode."""
        has_left_training = not use.training and trained_in == "train"
        if any(each.role == "training" for each in self.open):
            return not use.with_grad and not use.training
        return has_left_training or not (use.with_grad or (use.training and not self.epoch))

    def starts_epoch(self) -> bool:
        """Whether it would be a new epoch if the script now trained on its batches."""
        return any(self._starts_epoch(each) for each in self.current if each.role != "training")

    def repeats_epoch(self, followed: Followed) -> bool:
        """Whether a pass that has yet to give a batch begins just as this epoch's training did."""
        earlier = self._routes[followed.route]
        alike = [each for each in earlier if each[0] == id(followed.loader.dataset)]
        # After one pass alone, other data may be the validation of `for phase in ...`.
        telling = alike or (earlier if len(earlier) > 1 else [])
        return bool(telling) and all(loop in self._loops for _, loop in telling)

    def is_in_epoch(self, but: Followed | None = None) -> bool:
        """Whether a pass that trains is still going on."""
        training = (each for each in self.open if each.role == "training" and each is not but)
        return any(not self._is_spent(each) or each in self.current for each in training)

    def before_backward(self, backward: Pass) -> None:
        uses = backward.uses
        fed = [each for use in uses for each in self.feeding(use)] if uses else self.current
        # An attack or a saliency map takes gradients while it validates.
        probes = self.steps.taken and uses and not any(use.training for use in uses)
        for followed in fed:
            self._use(followed)
            if not probes or followed.loop in self._loops:
                self._train(followed)
        if not fed and self.cadence is None:
            self.cadence = cadence_of(None, 0)
        self._shapes.update(tuple(weight.shape) for weight in backward.leaves.values())

    def _after_backward(self, event: AfterBackward) -> None:
        if self.steps.taken and not self._optimizers.stepping():
            self._updated(event)

    def _updated(self, _: object) -> None:
        for followed in self.current:
            if followed.loop is not None and followed.batches > followed.updated_at:
                self._train(followed)
                followed.period = followed.batches - (followed.updated_at or followed.ahead)
                followed.updated_at = followed.batches
                if followed.length and not followed.is_over:
                    self.steps_in_epoch = -(-followed.length // followed.period)

    def built(self, loader: DataLoader[Any]) -> None:
        """Accelerate and Lightning build a loader again, around the script's own sampler."""
        with self.guarded():
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            earlier = (place for each, place in self._built.items() if each.sampler is sampler)
            self._built[loader] = next(earlier, None) or stack.user_place()

    def iterating(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        if self._is_fetching or threading.get_ident() != self._thread:
            return batches
        return Batches(self, loader, batches, is_cycled=consumers.is_given_to_cycle())

    def sampled(self, batch: Any, indices: Any) -> None:
        self._sampled = id(batch), indices

    def saved(self, state: Any, path: str | None) -> None:
        with self.guarded():
            if _holds_weights(state, self._shapes) and self.steps.passes:
                self._end(each for each in self.open if self._is_spent(each))
                self._note("checkpoint")
                self._send(CheckpointSaved(state, path, stack.user_place()))

    def draw(self, source: "Batches") -> Any:
        """The next batch for the script."""
        if self._is_fetching or threading.get_ident() != self._thread:
            return next(source.batches)
        with self.guarded():
            self._before_batch(source)
        followed = source.followed
        if followed not in self.open or followed is None:
            return next(source.batches)
        if self.director and not followed.is_over:
            self.director.asked(followed)
        self._is_fetching = True
        try:
            if followed.was_cut:
                raise StopIteration
            batch = next(source.batches)
        except StopIteration:
            followed.is_over = True
            # A prefetcher finds the end before the script has had the last batch.
            if not followed.ahead and followed.used_at == followed.batches:
                with self.guarded():
                    self._end([followed])
            raise
        finally:
            self._is_fetching = False
        with self.guarded():
            self._after_batch(followed, batch)
        return batch

    def _before_batch(self, source: "Batches") -> None:
        followed = source.followed
        if followed is None:
            self._end(each for each in self.open if self._is_spent(each))
            asked = consumers.askers()
            route = hash(tuple((asker.code, asker.line) for asker in asked))
            followed = source.followed = Followed(
                loader=source.loader,
                length=size_of(source.loader),
                place=stack.user_place(),
                built_at=self._built.get(source.loader),
                epoch=self.epoch,
                source=weakref.ref(source),
                route=route,
                since=self.steps.count(),
                is_cycled=source.is_cycled,
            )
            # One that was only looked at, through an iterator that the script keeps, is done with.
            self.current = [each for each in self.current if each.place == followed.place]
            self.open.append(followed)
            self._send(PassBegan(followed))
        if followed.loop is None:
            followed.asked = consumers.askers()
        elif followed.role == "other":
            followed.role = "validation"

    def _after_batch(self, followed: Followed, batch: Any) -> None:
        key, indices = self._sampled
        indices = _as_tuple(indices) if key == id(batch) else None
        followed.batches += 1
        followed.samples += len(indices) if indices else followed.loader.batch_size or 1
        others = [] if self._was_used else [each for each in self.current if each is not followed]
        self.current, self._was_used = [*others, followed], False
        self._send(BatchDrawn(followed, batch, indices))

    def _use(self, followed: Followed) -> None:
        if followed.loop is None and (consumer := consumers.consumer_among(followed.asked)):
            followed.loop = consumer.loop
            followed.ahead = followed.batches - 1
            if not consumers.feeds_other_ranks(followed.asked):
                switch = switch_for(consumer.frame)
                followed.switch = None if consumer.can_end else switch
                followed.is_trainers = switch is not None
                followed.can_end = consumer.can_end and not followed.is_cycled
                if switch and followed.length:
                    followed.length = int(min(followed.length, switch.most_batches))
        if followed.used_at != followed.batches:
            followed.used_at = followed.batches
            if self.director:
                self.director.used(followed)

    def _train(self, followed: Followed) -> None:
        if followed.role == "training" or followed not in self.open:
            return
        is_new = self._starts_epoch(followed) or not self.epoch
        if is_new:
            self.epoch += 1
            self._loops.clear()
        self._loops.add(followed.loop)
        followed.role, followed.epoch = "training", self.epoch
        self.could_cut |= followed.can_end or followed.switch is not None
        self._routes[followed.route].append((id(followed.loader.dataset), followed.loop))
        if self.cadence is None:
            self.cadence = _cadence(followed)
        if is_new:
            self._send(EpochBegan(self.epoch, followed))

    def _starts_epoch(self, followed: Followed) -> bool:
        """A loop that has trained begins again, and not beside or inside one that goes on."""
        return followed.loop in self._loops and not self.is_in_epoch(but=followed)

    def _is_spent(self, followed: Followed) -> bool:
        """Lightning never asks for a batch beyond the last."""
        is_whole = followed.switch is not None and followed.batches == followed.length
        return followed.is_over or is_whole or followed.source() is None

    def _end(self, passes: Iterable[Followed]) -> None:
        for followed in list(passes):
            self.open.remove(followed)
            self.current = [each for each in self.current if each is not followed]
            followed.is_over, followed.asked, followed.switch = True, [], None
            if followed.role != "training" and followed.loop is not None:
                is_dropped = self._thread is None and followed.may_train
                followed.role = followed.role if is_dropped else "validation"
                self._routes[followed.route].append((id(followed.loader.dataset), None))
            if followed.role == "validation" and self.steps.passes:
                self._note("validation")
            self._send(PassEnded(followed))

    def _note(self, stage: Stage) -> None:
        self.seen.setdefault(stage, {}).setdefault(self.epoch, self.steps.taken)


class Batches:
    """What the script iterates over. Everything but the next batch is its own iterator's."""

    def __init__(
        self, passes: Passes, loader: DataLoader[Any], batches: Iterator[Any], *, is_cycled: bool
    ) -> None:
        self.loader, self.batches, self.is_cycled = loader, batches, is_cycled
        self.followed: Followed | None = None
        self._passes = weakref.ref(passes)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self.followed is not None and self.followed.was_cut:
            raise StopIteration
        passes = self._passes()
        return passes.draw(self) if passes else next(self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "batches"), name)


def _cadence(followed: Followed) -> Cadence:
    if followed.switch is not None:
        return Cadence({}, followed.switch.epochs)
    consumer = consumers.consumer_among(followed.asked)
    return cadence_of(consumer.frame, consumer.loop[1]) if consumer else Cadence({}, None)


def _as_tuple(indices: Any) -> tuple[Any, ...] | None:
    each = indices.tolist() if hasattr(indices, "tolist") else indices
    return tuple(each) if isinstance(each, list | tuple | range) else None


def _holds_weights(state: Any, shapes: set[tuple[int, ...]], depth: int = 0) -> bool:
    """As opposed to saved predictions, features or a random state."""
    if isinstance(state, nn.Module):
        return True
    if not isinstance(state, Mapping | list | tuple) or depth > 3:
        return False
    parts = state.values() if isinstance(state, Mapping) else state[:16]
    return any(
        tuple(part.shape) in shapes
        if isinstance(part, Tensor)
        else _holds_weights(part, shapes, depth + 1)
        for part in parts
    )
