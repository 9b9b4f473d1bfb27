"""How the names in a checkpoint relate to the names in a model."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from modinspect.report.inventory import Mismatch
from modinspect.text import some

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


def likely_renames(
    unexpected: Mapping[str, object], missing: Mapping[str, object]
) -> tuple[tuple[str, str], ...]:
    """Pairs of a prefix in the file and one in the model, with like names and shapes under both."""
    in_file, in_model = _by_prefix(unexpected), _by_prefix(missing)
    model_prefixes = defaultdict(list)
    for prefix, rest in in_model.items():
        model_prefixes[frozenset(rest)].append(prefix)
    renames: list[tuple[str, str]] = []
    explained: set[str] = set()
    taken: set[str] = set()
    for prefix in sorted(in_file, key=lambda prefix: (-len(in_file[prefix]), -len(prefix))):
        rest = in_file[prefix]
        if prefix + rest[0][0] in explained:
            continue
        free = (new for new in model_prefixes[frozenset(rest)] if new + rest[0][0] not in taken)
        if (new := next(free, None)) is not None:
            explained.update(prefix + name for name, _ in rest)
            taken.update(new + name for name, _ in rest)
            renames.append(_without_common_end(prefix, new))
    return tuple(dict.fromkeys(renames))


def _without_common_end(old: str, new: str) -> tuple[str, str]:
    before, after = old.split(".")[:-1], new.split(".")[:-1]
    while before and after and before[-1] == after[-1]:
        del before[-1], after[-1]
    return "".join(f"{part}." for part in before), "".join(f"{part}." for part in after)


def _by_prefix(shapes: Mapping[str, object]) -> dict[str, list[tuple[str, object]]]:
    under = defaultdict(list)
    for name, shape in shapes.items():
        for cut in [0, *(at + 1 for at, character in enumerate(name) if character == ".")]:
            under[name[:cut]].append((name[cut:], shape))
    return under


def explain(mismatch: Mismatch) -> list[str]:
    """A sentence for each way in which weights and model disagree."""
    shapes = [
        f"{name} ({_shape(stored)} in the file, {_shape(built)} in the model)"
        for name, stored, built in mismatch.misshapen
    ]
    renames = [f"{old}* in the file to {new}* in the model" for old, new in mismatch.renames]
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


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
