"""Lightning: its steps run with a trainer that logs nothing and updates nothing."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch import Tensor

from modinspect.runtime.libraries.library import Library
from modinspect.runtime.model.inputs import Inputs

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_LENGTH_OF_TRAINING = 1000  # in steps, for schedules that ask


class Lightning(Library):
    name = "lightning"
    packages = ("lightning", "pytorch_lightning")
    bookkeeping = ("_hparams", "_hparams_initial", "_trainer", "_example_input_array", "_fabric")

    def owns(self, module: Any) -> bool:
        return "example_input_array" in getattr(module, "__dict__", ()) or super().owns(module)

    def example_inputs(self, model: Any) -> Inputs | None:
        example = getattr(model, "example_input_array", None)
        return None if example is None else Inputs.of(example)

    def training_method(self, model: Any) -> str | None:
        step = getattr(type(model), "training_step", None)
        is_own = step is not None and step.__module__.partition(".")[0] not in self.packages
        return "training_step" if is_own else None

    def method(self, model: Any, name: str) -> Any:
        step = getattr(model, name)
        base = next((cls for cls in type(model).__mro__ if cls.__name__ == "LightningModule"), None)
        if name not in _STEPS or base is None:
            return step
        package = base.__module__.partition(".core.")[0]

        @wraps(step)
        def run(*args: Any, **kwargs: Any) -> Any:
            with _in_training(model, package) as losses:
                output = step(*args, **kwargs)
            # Under manual optimization the losses are what the step passed to manual_backward.
            return {"loss": sum(losses[1:], losses[0])} if losses else output

        return run


@contextmanager
def _in_training(model: Any, package: str) -> Iterator[list[Tensor]]:
    losses: list[Tensor] = []

    @cache
    def configured() -> tuple[list[Any], list[Any]]:
        optimizers, schedulers = _sorted_out(model.configure_optimizers())
        for each in (*optimizers, *schedulers):
            each.step = each.zero_grad = _nothing
        for optimizer in optimizers:
            optimizer.optimizer, optimizer.step = optimizer, _only_the_closure
        return optimizers, schedulers

    stand_ins = {
        "_trainer": _trainer(package, configured),
        "log": _nothing,
        "log_dict": _nothing,
        "clip_gradients": _nothing,
        "manual_backward": lambda loss, *args, **kwargs: losses.append(loss),
        "optimizers": lambda use_pl_optimizer=True: _one_or_all(configured()[0]),
        "lr_schedulers": lambda: _one_or_all(configured()[1]) or None,
    }
    attributes = vars(model)
    before = {name: attributes[name] for name in stand_ins if name in attributes}
    attributes.update(stand_ins)
    try:
        yield losses
    finally:
        for name in stand_ins:
            del attributes[name]
        attributes.update(before)


def _trainer(package: str, configured: Callable[[], tuple[list[Any], list[Any]]]) -> Any:
    answers = {
        "estimated_stepping_batches": _LENGTH_OF_TRAINING,
        "num_training_batches": _LENGTH_OF_TRAINING,
        "optimizers": property(lambda _: configured()[0]),
    }
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)  # a new trainer announces the machine's accelerators
    try:
        with warnings.catch_warnings(action="ignore"):
            return type("Trainer", (import_module(package).Trainer,), answers)(
                accelerator="cpu",
                devices=1,
                max_epochs=1,
                logger=import_module(f"{package}.loggers.logger").DummyLogger(),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
    finally:
        logging.disable(disabled)


def _sorted_out(configured: Any) -> tuple[list[Any], list[Any]]:
    """The optimizers and the schedulers, from any of the forms that Lightning accepts."""

    def steppers(value: Any) -> list[Any]:
        if isinstance(value, dict | list | tuple):
            inside = value.values() if isinstance(value, dict) else value
            return [found for inner in inside for found in steppers(inner)]
        return [value] if hasattr(value, "step") else []

    found = steppers(configured)
    optimizers = [each for each in found if hasattr(each, "param_groups")]
    return optimizers, [each for each in found if each not in optimizers]


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _only_the_closure(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
    return closure and closure()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
