from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, NotAsked, rule


@rule("error")
def over_budget(facts: Facts) -> Iterator[Fault]:
    """More parameters or bytes than the config allows.

    `max-params` limits the unique parameters, so a tied tensor counts once. `max-bytes` limits the
    bytes of all tensors, buffers too. Optimizer state counts toward neither.

    Shrink the model, or raise the budget. `modinspect params --tree` shows where the size is.
    """
    config, totals = facts.config, facts.report.totals
    if totals is None or (config.max_params is None and config.max_bytes is None):
        raise NotAsked("the config sets neither max-params nor max-bytes")
    budgets = (
        (totals.unique, "unique parameters", "max-params", config.max_params),
        (totals.bytes, "bytes", "max-bytes", config.max_bytes),
    )
    over = [
        f"{count:,} {what} are {count - limit:,} more than {key} allows ({limit:,})."
        for count, what, key, limit in budgets
        if limit is not None and count > limit
    ]
    if over:
        yield Fault(
            subjects=(),
            message=" ".join(over),
            fix="Shrink the model or raise the budget. `modinspect params --tree` shows the sizes.",
        )
