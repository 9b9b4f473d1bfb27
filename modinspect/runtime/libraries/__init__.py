"""What is known of outside libraries: one file for each, and one line in `LIBRARIES`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from modinspect.errors import InspectError
from modinspect.names import join
from modinspect.runtime.libraries.diffusers import Diffusers
from modinspect.runtime.libraries.library import Library
from modinspect.runtime.libraries.lightning import Lightning
from modinspect.runtime.libraries.peft import Peft
from modinspect.runtime.libraries.sentence_transformers import SentenceTransformers
from modinspect.runtime.libraries.timm import Timm
from modinspect.runtime.libraries.torchvision import Torchvision
from modinspect.runtime.libraries.transformers import Transformers
from modinspect.runtime.model.tree import Tree, unwrap
from modinspect.settings.options import Options

# A library that builds on another comes before it.
LIBRARIES = (
    Lightning(),
    Peft(),
    SentenceTransformers(),
    Diffusers(),
    Transformers(),
    Timm(),
    Torchvision(),
)
_UNKNOWN = Library()


def named(name: str) -> Library:
    return next(library for library in LIBRARIES if library.name == name)


def for_folder(folder: Path, options: Options) -> Library:
    for library in LIBRARIES:
        if library.builds(folder, options):
            return library
    raise InspectError(f"{folder} has no config from which a known library builds a model.")


def owner(module: Any) -> Library:
    """The library that the module's class comes from, or one that knows nothing."""
    return next((library for library in LIBRARIES if library.owns(module)), _UNKNOWN)


def behind(root: Any) -> tuple[Library, Any]:
    """The model that takes the root's arguments, such as the one under PEFT, and its library."""
    root = unwrap(root)
    model = owner(root).wrapped(root)
    return owner(model), model


def declared_ties(model: Any) -> list[tuple[str, ...]]:
    """The names of tensors that a library's class, anywhere in the model, says are one."""
    tree = model if isinstance(model, Tree) else Tree(model)
    declaring = _outermost(tree, lambda library, module: library.declared_ties(module))
    held = {name for name, _, _ in tree.tensors()} if declaring else set()
    ties = (
        tuple(name for name in (join(fqn, inner) for inner in tie) if name in held)
        for fqn, declared in declaring
        for tie in declared
    )
    return [tie for tie in ties if len(tie) > 1]


def is_causal(root: Any) -> bool:
    """Whether a library's class says that no output depends on a later position."""
    library, model = behind(root)
    return library.is_causal(model)


def training_method(root: Any) -> str | None:
    root = unwrap(root)
    return owner(root).training_method(root)


def bookkeeping(module: Any) -> Collection[str]:
    return owner(module).bookkeeping


def turn_on_checkpointing(root: Any) -> bool:
    """In every outermost part that has a switch for it. False if none has."""
    switched = _outermost(Tree(root), lambda library, m: library.turn_on_checkpointing(m) or None)
    return bool(switched)


def _outermost(tree: Tree, ask: Callable[[Library, Any], Any]) -> list[tuple[str, Any]]:
    """The answers that are not None. A module that answers speaks for all that is inside it."""
    answers: list[tuple[str, Any]] = []
    owners = {cls: owner(module) for cls, module in {type(m): m for m in tree.modules}.items()}
    for module in tree.modules:
        if (library := owners[type(module)]) is not _UNKNOWN:
            fqn = tree.fqn(module)
            inside = answers and fqn.startswith(answers[-1][0] and f"{answers[-1][0]}.")
            if not inside and (answer := ask(library, module)) is not None:
                answers.append((fqn, answer))
    return answers
