"""What modinspect may ask of an outside library. Each library's file answers what it can."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct
from torch import Tensor, nn

from modinspect.errors import InspectError, describe
from modinspect.formats.hub_folder import CONFIG, read_config
from modinspect.report.inventory import Inventory, Mismatch
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.specs import Specs
from modinspect.settings.options import Options


class Pretrained(Struct, frozen=True):
    """A model with the weights that its library loaded, and how they fitted."""

    module: nn.Module
    mismatch: Mismatch | None = None
    notes: tuple[str, ...] = ()


class Base(Struct, frozen=True):
    """The model that an adapter goes on: a folder or a repository, and changes to its config."""

    source: str
    revision: str | None
    init: dict[str, Any]


class Library:
    """Every answer defaults to "nothing known". Asking about a live model imports nothing."""

    name: ClassVar[str]  # as pip and the user spell it
    packages: ClassVar[tuple[str, ...]]  # as Python imports it
    safe_to_unpickle: ClassVar[bool] = False  # its module classes, enums and dataclasses
    reviewed_globals: ClassVar[tuple[str, ...]] = ()  # other names that a pickle may use
    bookkeeping: ClassVar[tuple[str, ...]] = ()  # attributes that hold its own copies of things

    def imported(self) -> Any:
        try:
            return import_module(self.packages[0])
        except ImportError as error:
            raise InspectError(
                f"This model needs {self.name}, which cannot be imported ({error}).\n"
                f"Install it with `pip install {self.name}`."
            ) from error

    # Building a model

    def create(self, name: str, init: dict[str, Any]) -> nn.Module:
        """The architecture of this name, with fresh weights."""
        raise NotImplementedError

    def builder(self, cls: type) -> Callable[..., nn.Module] | None:
        """For a class of the library that is built from a config: what takes its settings."""
        return None

    def builds(self, folder: Path, options: Options) -> bool:
        return False

    def build(self, folder: Path, options: Options) -> nn.Module:
        """The model that the folder's config describes, with fresh weights."""
        raise NotImplementedError

    def other_files(self, names: Collection[str], folder: str) -> list[str]:
        """Those of a repository's files that it needs beside the folder's config and weights."""
        return []

    def weight_folders(self, folder: Path) -> list[Path]:
        """The folders whose weights `load` reads."""
        return [folder]

    def load(self, folder: Path, stored: Inventory, options: Options) -> Pretrained | None:
        """None where the stored tensors are simply copied, by name, into what `build` gives."""
        return None

    def base_of(self, folder: Path, stored: Inventory | None) -> Base | None:
        """For an adapter, the model to load first and pass to `adapt`."""
        return None

    def adapt(self, base: nn.Module, folder: Path, stored: Inventory | None) -> Pretrained:
        """`stored` is None where no weights are to be loaded."""
        raise NotImplementedError

    # Knowing a live model

    def owns(self, module: Any) -> bool:
        return any(
            cls.__module__.partition(".")[0] in self.packages for cls in type(module).__mro__
        )

    def wrapped(self, module: Any) -> Any:
        """The model that this one passes its arguments on to, or else itself."""
        return module

    def example_inputs(self, model: Any) -> Inputs | None:
        """Real inputs for forward that the model carries."""
        return None

    def described_inputs(self, model: Any) -> list[Specs]:
        """Whole sets of inputs for forward, the fullest first."""
        return []

    def token_ids(self, model: Any) -> range | None:
        """The ids that stand for ordinary words."""
        return None

    def arrange_values(self, model: Any, tensors: dict[str, Tensor]) -> None:
        """Write into made-up inputs the values that the model insists on."""

    def current_names(self, model: Any, keys: Iterable[str]) -> dict[str, str | None]:
        """For stored keys that the library's own loader renames: the name, or None if dropped."""
        return {}

    def declared_ties(self, model: Any) -> list[tuple[str, ...]] | None:
        return None

    def is_causal(self, model: Any) -> bool:
        return False

    def training_method(self, model: Any) -> str | None:
        """The method that training calls in place of forward."""
        return None

    def method(self, model: Any, name: str) -> Any:
        """What to call for this method of the model."""
        return getattr(model, name)

    def turn_on_checkpointing(self, model: Any) -> bool:
        """False if the model has no switch for activation checkpointing."""
        return False


def reported_fit(fit: dict[str, Any]) -> Mismatch:
    """From what a Hugging Face loader returns for `output_loading_info=True`."""
    return Mismatch(
        missing=tuple(sorted(fit["missing_keys"])),
        unexpected=tuple(sorted(fit["unexpected_keys"])),
        misshapen=tuple((n, tuple(a), tuple(b)) for n, a, b in sorted(fit["mismatched_keys"])),
    )


def config_in(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    return read_config(folder / CONFIG) if (folder / CONFIG).is_file() else {}


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except InspectError:
        raise
    except Exception as error:
        raise InspectError(f"{what}: {describe(error)}") from error


@contextmanager
def quiet(package: Any) -> Iterator[Any]:
    """A Hugging Face package without its progress bar and report on loading: ours cover both."""
    log = package.utils.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield package
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


def setting(config: Any, *names: str) -> Any:
    """The first of these settings that the config has."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def forward_arguments(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)
