"""The lint rules. Each is one file here, and one line below."""

from difflib import get_close_matches
from importlib import import_module

from modinspect.errors import InspectError
from modinspect.rules import behaviour, loop
from modinspect.rules.rule import Rule

_FILES = (
    "unused_parameter",
    "detached_parameter",
    "sometimes_unused",
    "broken_tie",
    "storage_only_tie",
    "checkpoint_mismatch",
    "wrapper_prefix",
    "unregistered_module",
    "unregistered_parameter",
    "unregistered_tensor",
    "repeated_layer",
    "module_cycle",
    "gradient_accumulated_twice",
    "non_finite_output",
    "random_in_eval",
    "batch_mixing",
    "non_finite_weight",
    "zero_adapter",
    "duplicate_weights",
    "empty_weight",
    "oversized_storage",
    "unsafe_pickle",
    "over_budget",
    "baseline_drift",
    "rank_divergence",
    *(f"behaviour.{file}" for file in behaviour.FILES),
    *(f"loop.{file}" for file in loop.FILES),
)

_MADE = (getattr(import_module(f"{__name__}.{f}"), f.rpartition(".")[2]) for f in _FILES)
RULES: dict[str, Rule] = {made.name: made for made in _MADE}


def find_rule(typed: str, where: str = "") -> Rule:
    name = typed.strip().lower().replace("_", "-")
    if name in RULES:
        return RULES[name]
    close = get_close_matches(name, RULES, n=1) or [known for known in RULES if name in known]
    hint = f"Did you mean {close[0]}?" if close else "`modinspect rule` lists them."
    raise InspectError(f"{where and where + ': '}there is no rule {typed!r}. {hint}")
