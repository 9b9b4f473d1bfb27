"""What is said of a recognised architecture, and the command that builds it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from modinspect.recognition.shapes import Match
from modinspect.report.inventory import Inventory
from modinspect.report.recognition import Recognised
from modinspect.settings.assignments import as_options
from modinspect.text import plural, some

_MOST_ARGUMENTS = 3  # in a headline; the command has them all


def described(
    found: Sequence[Match], target: str, stored: Inventory, key: str | None, *, built: bool
) -> Recognised:
    """The first of `found` is taken. `built` says that a model has taken the tensors."""
    match, others = found[0], tuple(other.spec for other in found[1:])
    count = plural(sum(entry.alias_of is None for entry in stored.entries), "tensor")
    notes = [f"Recognised {title(match)}: all {count} fit."]
    if others:
        notes.append(f"They also fit {some(others, 4)}. --model chooses.")
    if built:
        notes.append(_untold(match))
    notes.append(
        f"To {'repeat' if built else 'run'} it: {command(target, match.spec, match.init, key)}"
    )
    return Recognised(
        library=match.library, name=match.name, init=match.init, others=others, notes=tuple(notes)
    )


def title(match: Match) -> str:
    """`torchvision resnet18(num_classes=10)`."""
    arguments = [f"{name}={value!r}" for name, value in match.init.items()]
    if len(arguments) > _MOST_ARGUMENTS:
        arguments[_MOST_ARGUMENTS:] = ["..."]
    return f"{match.library} {match.name}" + (f"({', '.join(arguments)})" if arguments else "")


def command(target: str, spec: str, init: Mapping[str, Any], key: str | None) -> str:
    """Quoted for a shell."""
    words = ["modinspect", "trace", target, *(("--key", key) if key else ())]
    return f"{shlex.join(words)} {model_options(spec, init)}"


def model_options(spec: str, init: Mapping[str, Any]) -> str:
    return f"--model {shlex.quote(spec)} {as_options('--init', init)}".rstrip()


def _untold(match: Match) -> str:
    if match.library != "transformers":
        return (
            "Shapes do not tell activations, strides or the size of image. The model has its "
            "library's defaults; --init changes them, and --input sets the image."
        )
    if not match.assumed:
        return "Shapes do not tell the rest of its config, which has its defaults. --init sets it."
    return f"Shapes do not tell these, so they are assumed: {as_options('--init', match.assumed)}"
