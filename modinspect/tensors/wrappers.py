"""The prefixes that wrappers leave on keys, as far as the keys alone can tell."""

from collections.abc import Sequence

_PARALLEL = "module."
WRAPPERS = {
    _PARALLEL: "DataParallel or DDP",
    "_orig_mod.": "torch.compile",
    "_checkpoint_wrapped_module.": "checkpoint_wrapper",
    "_fsdp_wrapped_module.": "FSDP",
}


def wrappers_of(keys: Sequence[str]) -> list[str]:
    """`module.` may be a real child, so it counts only when every key begins with it."""
    dotted = [f".{key}" for key in keys]
    found = [p for p in WRAPPERS if p != _PARALLEL and any(f".{p}" in key for key in dotted)]
    if keys and all(unwrapped(key, found).startswith(_PARALLEL) for key in keys):
        found.insert(0, _PARALLEL)
    return found


def unwrapped(key: str, prefixes: Sequence[str]) -> str:
    kept = (part for part in key.split(".") if part == "module" or f"{part}." not in prefixes)
    return ".".join(kept).removeprefix(_PARALLEL if _PARALLEL in prefixes else "")
