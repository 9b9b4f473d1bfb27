"""How the names in a checkpoint relate to the names in a model."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from modinspect.compare.renames import Renames, Shapes
from modinspect.report.inventory import Mismatch
from modinspect.text import shape_text, some

_COMPILED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = "module"


def without_wrappers(
    keys: Sequence[str], wanted: Collection[str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Each key's name in the model, and the wrapper prefixes that were taken off for it."""
    names, stripped = {}, dict[str, None]()
    for key in keys:
        parts = key.split(".")
        kept = [part for part in parts if part not in _COMPILED]
        # `module` may be a real child, so it goes only where that gives one of the model's names.
        choices = [parts, kept]
        choices += [kept[:at] + kept[at + 1 :] for at, part in enumerate(kept) if part == _PARALLEL]
        choices.append([part for part in kept if part != _PARALLEL])
        fit = next((choice for choice in choices if ".".join(choice) in wanted), None)
        if fit is not None:
            stripped |= dict.fromkeys(f"{part}." for part in Counter(parts) - Counter(fit))
        names[key] = ".".join(kept if fit is None else fit)
    if f"{_PARALLEL}." in stripped and all(key.startswith(f"{_PARALLEL}.") for key in keys):
        strangers = (key for key in keys if names[key] not in wanted)
        names |= {key: names[key].removeprefix(f"{_PARALLEL}.") for key in strangers}
    return names, tuple(stripped)


def enclosing_prefix(keys: Collection[str], wanted: Collection[str]) -> str:
    """The prefix under which a wrapper, such as a LightningModule, stored all the model's names."""
    first, stored = next(iter(wanted), ""), set(keys)
    prefixes = [key.removesuffix(first) for key in keys if key.endswith(f".{first}")]
    whole = [prefix for prefix in prefixes if all(prefix + name in stored for name in wanted)]
    return min(whole, key=lambda prefix: "ema" in prefix.lower(), default="")


def likely_renames(unexpected: Shapes, missing: Shapes) -> tuple[tuple[str, str], ...]:
    """Pairs of a prefix in the file and one in the model, with like names and shapes under both."""
    return Renames(unexpected, missing).prefixes()


def mismatch_between(
    stored: Mapping[str, tuple[int, ...]], built: Mapping[str, tuple[int, ...]]
) -> Mismatch:
    missing = {name: shape for name, shape in built.items() if name not in stored}
    spare = {name: shape for name, shape in stored.items() if name not in built}
    return Mismatch(
        missing=tuple(missing),
        unexpected=tuple(spare),
        misshapen=tuple((n, s, built[n]) for n, s in stored.items() if built.get(n, s) != s),
        renames=likely_renames(spare, missing),
    )


def explain(mismatch: Mismatch) -> list[str]:
    """A sentence for each way in which weights and model disagree."""
    shapes = [
        f"{name} ({shape_text(stored)} in the file, {shape_text(built)} in the model)".replace(
            "×", "x"
        )
        for name, stored, built in mismatch.misshapen
    ]
    renames = [
        f"{_as_glob(old)} in the file to {_as_glob(new)} in the model"
        for old, new in mismatch.renames
    ]
    parts = {
        "Missing from the file": mismatch.missing,
        "Stored but not in the model": mismatch.unexpected,
        "Of another shape": shapes,
        "Probably renamed": renames,
        "Tied in the model, but different in the file": [
            " and ".join(t) for t in mismatch.conflicts
        ],
        "Wrapper prefix taken off the keys": mismatch.stripped,
    }
    return [f"{title}: {some(names).removesuffix('.')}." for title, names in parts.items() if names]


def _as_glob(start: str) -> str:
    return start if start and not start.endswith(".") else f"{start}*"
