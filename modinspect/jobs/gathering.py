"""From a target to the facts that lint judges. Imports torch only for a target that can run."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from msgspec.structs import replace

from modinspect import formats, launch
from modinspect.baselines import read_snapshot
from modinspect.config import Config
from modinspect.errors import InspectError, Refused, describe
from modinspect.jobs.inspection import target_name
from modinspect.options import Mode, Options
from modinspect.report.inventory import Entry, Inventory
from modinspect.report.observations import Observations, Question
from modinspect.rules.facts import Facts
from modinspect.rules.pickle_names import dangerous
from modinspect.summary import summarize
from modinspect.targets import parse_target

if TYPE_CHECKING:
    from modinspect.runtime.inputs import Inputs

STATIC = "--static runs nothing"
_MOST_RIVALS = 8  # each is a further read of the file
_WEIGHTS_ONLY = "the file holds weights and no code; name the code with --model"

log = logging.getLogger("modinspect")


def gather(
    target: Any,
    options: Options,
    inputs: Inputs | None,
    config: Config,
    questions: Collection[Question],
    *,
    static: bool,
) -> Facts | None:
    """None where there is nothing to read without running it."""
    name = target_name(target)
    path = parse_target(target) if isinstance(target, str) else None
    baseline = read_snapshot(config.baseline) if config.baseline else None
    stored = _read(path, options, static) if isinstance(path, Path) else None
    rivals = _rivals(path, stored) if isinstance(path, Path) and stored else ()

    def unbuilt(stored: Inventory, reason: str, error: str | None = None) -> Facts:
        return Facts(
            inventory=stored,
            report=replace(summarize(name, stored), error=error),
            stored=stored,
            rivals=rivals,
            config=config,
            baseline=baseline,
            against=options.model,
            not_built=reason,
            seen=Observations(unanswered=dict.fromkeys(get_args(Question), reason)),
        )

    if (
        isinstance(path, Path)
        and stored
        and (reason := _why_not_build(path, stored, options, static))
    ):
        empty = not (stored.entries or stored.modules or dangerous(stored.pickle_globals))
        return unbuilt(stored, reason, f"{name} holds no tensors." if empty else None)
    if static:
        return None

    from modinspect.runtime.loading import WeightsOnly, load
    from modinspect.runtime.probes import examine

    try:
        loaded = load(target, options)
    except WeightsOnly as error:
        return unbuilt(stored or error.inventory, _WEIGHTS_ONLY)
    except InspectError as error:
        if stored is None:
            raise
        log.debug("", exc_info=True)
        # Like weights without their code, unless the user has tried to supply it.
        if isinstance(error, Refused) and not options.imports:
            how = "--trust" if stored.format == "pt2" else "--import FILE.py or --trust"
            return unbuilt(stored, f"loading the file would run its own Python; add {how}")
        return unbuilt(stored, "the model could not be loaded", describe(error))

    traced = None
    if baseline is not None and baseline.calls is not None:
        mode = next((mode for mode in get_args(Mode) if mode == baseline.mode), options.mode)
        traced = replace(options, mode=mode)
    seen, ran = examine(loaded, options, inputs, questions, traced)
    # After the runs, which give a lazy module its shapes.
    inventory = loaded.inventory()
    counted = summarize(name, inventory)
    report = replace(
        counted,
        error=ran.error,
        calls=ran.calls,
        backward=ran.backward,
        uncalled=ran.uncalled,
        run=ran.run,
        notes=tuple(dict.fromkeys(counted.notes + ran.notes)),
    )
    return Facts(
        inventory=inventory,
        report=report,
        stored=stored or loaded.stored,
        rivals=rivals,
        config=config,
        baseline=baseline,
        against=options.model,
        mismatch=loaded.mismatch and (loaded.mismatch.as_stored or loaded.mismatch),
        seen=seen,
        among_ranks=launch.is_joined(),
    )


def _read(path: Path, options: Options, static: bool) -> Inventory | None:
    if options.fake and not static and (path / "config.json").is_file():
        return None  # the folder need not have any weights
    return formats.read_inventory(path, options.key)


def _rivals(path: Path, stored: Inventory) -> tuple[Entry, ...]:
    return tuple(
        replace(entry, name=f"{key}.{entry.name}")
        for key in stored.rivals[:_MOST_RIVALS]
        for entry in formats.read_inventory(path, key).entries
        if entry.read
    )


def _why_not_build(path: Path, stored: Inventory, options: Options, static: bool) -> str | None:
    if static:
        return STATIC
    if dangerous(stored.pickle_globals) and not (options.trust and stored.modules):
        return "the file is not safe to load"
    if options.model or stored.holds_code or stored.format == "huggingface":
        return None
    beside_config = (path.parent / "config.json").is_file()
    return _WEIGHTS_ONLY + (", or lint the whole folder" if beside_config else "")
