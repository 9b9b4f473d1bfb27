"""Builds what bare weights were recognised as, and believes it only if it takes them all."""

from importlib.util import find_spec

from msgspec.structs import replace

from modinspect import recognition
from modinspect.compare.mismatch import explain
from modinspect.errors import InspectError
from modinspect.recognition import Match
from modinspect.recognition.advice import advice, own_commands
from modinspect.recognition.templates import STALE
from modinspect.recognition.wording import described, title
from modinspect.report.inventory import Inventory, Mismatch
from modinspect.report.recognition import Recognised
from modinspect.runtime.loading import Loaded, WeightsOnly, load
from modinspect.subject import Subject

_MOST_TRIES = 3  # twins mostly fail alike


def load_or_recognise(subject: Subject) -> tuple[Loaded, Recognised | None]:
    """Like `load`. For weights that cannot be run, `WeightsOnly` says what to do next."""
    try:
        return load(subject), None
    except WeightsOnly as error:
        stored, opening = error.inventory, str(error).partition("\n")[0]
    name, options = subject.name, subject.options
    found = recognition.matches(stored, options.init)
    usable = [match for match in found if find_spec(match.library)]
    problems = []
    for match in usable[:_MOST_TRIES]:
        given = {field.removeprefix("config."): value for field, value in options.init.items()}
        built = replace(match, init=match.init | given)
        try:
            loaded = load(subject.with_options(model=built.spec, init=built.init))
        except InspectError as error:
            problems.append([f"They look like {title(built)}, which was not built.", str(error)])
            continue
        if differences := _differences(loaded.mismatch):
            problems.append([f"They look like {title(built)}, but it does not take them."])
            problems[-1] += differences
            continue
        return loaded, _believed([built, *(m for m in found if m is not match)], subject, stored)

    if problems:
        lines = problems[0]
    elif found:
        library = found[0].library
        lines = [
            f"They fit {title(found[0])}, and {library} is not installed.",
            f"Install it with `pip install {library}`, and repeat this command.",
        ]
    else:
        lines = advice(name, subject.path, stored, options.key)
    raise WeightsOnly("\n".join([opening, *lines]), stored)


def _differences(mismatch: Mismatch | None) -> list[str]:
    if mismatch is None:
        return []
    spare = tuple(name for name in mismatch.unexpected if not name.endswith(STALE))
    return [f"  {line}" for line in explain(replace(mismatch, unexpected=spare, stripped=()))]


def _believed(found: list[Match], subject: Subject, stored: Inventory) -> Recognised:
    name, key = subject.name, subject.options.key
    recognised = described(found, name, stored, key, built=True)
    # A class of the user's own with the same layers may well compute something else.
    own = own_commands(name, subject.path, stored, key)[:1]
    notes = [f"A class in your project fits too: {command}" for command in own]
    return replace(recognised, notes=(*recognised.notes, *notes))
