"""Names as they are shown, and as `--filter` matches them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

from modinspect.names import common_start, join
from modinspect.report.model import ModelReport


def root_class(model: ModelReport) -> str:
    """Empty for a file that does not name its classes."""
    known = next((module.type for module in model.modules if not module.fqn), "")
    return known or (model.calls[0].type if model.calls else "")


def facts(model: ModelReport) -> list[str]:
    """What the model is and how it ran, in a few words each."""
    run = model.run
    found = [
        root_class(model) != model.target.partition(" ")[0] and root_class(model),
        model.format,
        model.section and f"section {model.section}",
        run and run.mode and f"{run.mode} mode",
        run and run.fake and "fake tensors",
    ]
    return [fact for fact in found if isinstance(fact, str) and fact]


def common_owner(names: Iterable[str]) -> str:
    """What a heading can say for all these tensors. They keep the last part that they share."""
    return ".".join(common_start(name.split(".")[:-1] for name in names)[:-1])


def matcher(globs: Sequence[str], root: str) -> Callable[[str], bool]:
    """Whether a name, with or without the root's class, matches a glob or lies under a match."""
    if not globs:
        return lambda name: True
    # A bracket is tried as itself too: `layers[0]` is a name.
    spellings = [spelling for glob in globs for spelling in (glob, glob.replace("[", "[[]"))]
    match = re.compile(
        "|".join(fnmatch.translate(glob + under) for glob in spellings for under in ("", ".*"))
    ).match
    return lambda name: bool(match(name) or match(join(root, name)))
