from collections.abc import Iterator
from difflib import SequenceMatcher
from math import prod

from modinspect.compare.renames import Renames
from modinspect.facts.loads import Load, Shapes
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import some

_OPENINGS = {
    "loaded": "This load",
    "raised": "This load raised an error, and the script went on. It",
    "forgotten": "Nothing used the weights that are read here, so they",
}


@rule("warning", reads=("values",))
def load_missed(loads: tuple[Load, ...]) -> Faults:
    """A load leaves most of the model as it was, and most of the file unused.

    `strict=False`, a filter on the keys and an `except` all hide that the names do not match, as
    after `module.` from DDP. The model then trains from its random first values.

    Rename the keys as the finding says, and check the `missing_keys` that the load returns.

    A new head, an adapter alone and a dropped decoder are fine. A few layers that seem to have
    been renamed are a note.

    Example:

        saved = {f"module.{k}": v for k, v in nn.Linear(8, 2).state_dict().items()}
        model = nn.Linear(8, 2)
      - model.load_state_dict(saved, strict=False)
      + model.load_state_dict({k.removeprefix("module."): v for k, v in saved.items()})
        model(torch.randn(4, 8)).sum().backward()
        # modinspect run example.py
    """
    for load in loads:
        options = [(key, spare, _pairs(spare, load.missing)) for key, spare in load.spare.items()]
        section, spare, pairs = max(
            options, key=lambda o: (len(o[2]), "ema" not in o[0], len(o[1]))
        )
        if load.filled:  # what has the right name and shape was left out on purpose
            pairs = {old: new for old, new in pairs.items() if old != new}
            spare = {k: shape for k, shape in spare.items() if load.missing.get(k, 0) != shape}
        renamed = {name: load.missing[name] for name in pairs.values()}
        matrices = [old for old, new in pairs.items() if len(renamed[new] or ()) > 1]
        if load.how == "forgotten":
            is_sure = 2 * len(pairs) > len(load.missing)
            matrices = []
        elif not load.filled:
            is_sure = bool(pairs) or (bool(spare) and not load.is_used_elsewhere)
        else:
            wrapped = [old for old in matrices if _differ_by_wrappers(old, pairs[old])]
            is_sure = len(wrapped) > 1 or (len(matrices) > 1 and _outweighs(renamed, load.filled))
        is_mostly_lost = all(len(each) > 2 * len(load.filled) > 0 for each in (spare, load.missing))
        if is_sure or len(matrices) > 1 or is_mostly_lost:
            total = len(load.filled) + len(load.missing)
            yield Fault(
                message=f"{_OPENINGS[load.how]} filled {len(load.filled):,} of the {total:,} "
                f"parameters of {load.module}. Not filled: {some([*(renamed or load.missing)], 2)}."
                f" Unused in the checkpoint: {some([*(pairs or spare)], 2)}.",
                fix=_fix(section, pairs, is_loaded=load.how != "forgotten"),
                place=load.place,
                severity=None if is_sure else "note",
            )


def _pairs(spare: Shapes, missing: Shapes) -> dict[str, str]:
    """Each unused key with the parameter that it would fit."""
    pairs = {key: key for key, shape in spare.items() if missing.get(key, 0) == shape}
    for key in (key for key, shape in spare.items() if shape is None):
        parts = key.split(".")
        endings = (".".join(parts[start:]) for start in range(1, len(parts) - 1))
        pairs.update((key, name) for name in endings if name in missing)
    renamed = Renames(spare, missing).new_name
    return pairs | {old: new for old, new in renamed.items() if spare[old] == missing[new]}


def _differ_by_wrappers(old: str, new: str) -> bool:
    """One has all the parts of the other, in order, and some words more."""
    short, long = sorted((old.split("."), new.split(".")), key=len)
    rest = iter(long)
    is_inside = all(part in rest for part in short)
    return is_inside and not any(part.isdecimal() for part in set(long) - set(short))


def _outweighs(some: Shapes, others: Shapes) -> bool:
    ours, theirs = (sum(prod(shape or ()) for shape in each.values()) for each in (some, others))
    return len(some) > len(others) or ours > theirs


def _fix(section: str, pairs: dict[str, str], *, is_loaded: bool) -> str:
    steps = ["take the checkpoint's " + "".join(f"[{key!r}]" for key in section.split("."))]
    steps = steps if section else []
    if changes := list(dict.fromkeys(c for pair in pairs.items() for c in _changes(*pair))):
        steps.append(f"in the keys, {some(changes)}")
    elif not pairs:
        steps = ["check that the checkpoint is of this model"]
    if not is_loaded:
        steps.append("pass it to load_state_dict")
    text = "; ".join(steps) or "load these keys as they are"
    return f"{text[0].upper()}{text[1:]}. Then check the missing_keys that the load returns."


def _changes(old: str, new: str) -> Iterator[str]:
    before, after = old.split("."), new.split(".")
    for kind, start, end, first, last in SequenceMatcher(None, before, after).get_opcodes():
        gone, came = ".".join(before[start:end]), ".".join(after[first:last])
        if kind == "insert":
            yield f"put `{came}.` " + (f"after `{before[start - 1]}.`" if start else "in front")
        elif kind != "equal":
            yield f"replace `{gone}` with `{came}`" if came else f"remove `{gone}.`"
