from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule

_PARALLEL = "module."
_WRAPPERS = {
    _PARALLEL: "DataParallel or DDP",
    "_orig_mod.": "torch.compile",
    "_checkpoint_wrapped_module.": "checkpoint_wrapper",
    "_fsdp_wrapped_module.": "FSDP",
}


@rule("warning")
def wrapper_prefix(facts: Facts) -> Iterator[Fault]:
    """Keys that still carry `module.` or `_orig_mod.`.

    The state dict was taken from a DataParallel, DDP or `torch.compile` wrapper. The plain model
    refuses it or, with `strict=False`, loads nothing.

    Save the inner model's state dict: `ddp.module.state_dict()`, `compiled._orig_mod.state_dict()`.

    `_orig_mod.` counts anywhere in a key. `module.` counts when every key begins with it or, with
    `--model`, wherever the model has no child of that name.
    """
    if facts.stored is None or facts.stored.modules:
        return
    keys = [f".{entry.name}" for entry in facts.stored.entries]
    if facts.mismatch is not None and facts.against:
        found = list(facts.mismatch.stripped)
    else:
        found = [p for p in _WRAPPERS if p != _PARALLEL and any(f".{p}" in key for key in keys)]
        if keys and all(key.replace("._orig_mod.", ".").startswith(".module.") for key in keys):
            found.insert(0, _PARALLEL)
    if found:
        wrappers = " and ".join(f"`{prefix}` from {_WRAPPERS[prefix]}" for prefix in found)
        yield Fault(
            subjects=tuple(key[1:] for key in keys if any(f".{p}" in key for p in found)),
            message=f"The keys carry {wrappers}, so the plain model will not load them.",
            fix="Save the state dict of the model inside the wrapper, or strip that from the keys.",
        )
