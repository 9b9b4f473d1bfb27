"""From a target to the facts that lint judges. Imports torch only for a target that can run."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from modinspect import formats
from modinspect.compare import read_snapshot
from modinspect.errors import InspectError, Refused, describe
from modinspect.formats.pickle_names import dangerous
from modinspect.jobs.ranks import launch
from modinspect.report.inventory import Inventory
from modinspect.report.observations import Observations, Question
from modinspect.rules.facts import Facts
from modinspect.settings.config import Config
from modinspect.settings.options import Mode
from modinspect.subject import Subject
from modinspect.tensors.summary import summarize

if TYPE_CHECKING:
    from modinspect.runtime.model.inputs import Inputs

STATIC = "--static runs nothing"
_WEIGHTS_ONLY = "the file holds weights and no code; name the code with --model"

log = logging.getLogger("modinspect")


def gather(
    subject: Subject,
    inputs: Inputs | None,
    config: Config,
    questions: Collection[Question],
    *,
    static: bool,
) -> Facts | None:
    """None where there is nothing to read without running it."""
    name, options = subject.name, subject.options
    baseline = read_snapshot(config.baseline) if config.baseline else None
    stored = _read(subject, static)
    rivals = tuple(e for c in stored.companions for e in c.qualified() if e.read) if stored else ()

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

    if stored and (reason := _why_not_build(subject, stored, static)):
        empty = not (stored.entries or stored.modules or dangerous(stored.pickle_globals))
        return unbuilt(stored, reason, f"{name} holds no tensors." if empty else None)
    if static:
        return None

    from modinspect.runtime.loading import WeightsOnly, load
    from modinspect.runtime.probes import examine

    try:
        loaded = load(subject)
    except WeightsOnly as error:
        return unbuilt(stored or error.inventory, _WEIGHTS_ONLY)
    except InspectError as error:
        if stored is None:
            raise
        log.debug("", exc_info=True)
        # Like weights without their code, unless the user has tried to supply it.
        if isinstance(error, Refused) and not options.imports:
            how = (
                "--trust"
                if formats.traits_of(stored.format).program
                else "--import FILE.py or --trust"
            )
            return unbuilt(stored, f"loading the file would run its own Python; add {how}")
        return unbuilt(stored, "the model could not be loaded", describe(error))

    traced = None
    if baseline is not None and baseline.calls is not None:
        mode = next((mode for mode in get_args(Mode) if mode == baseline.mode), options.mode)
        traced = replace(options, mode=mode)
    seen, ran = examine(loaded, options, inputs, questions, traced)
    # After the runs, which give a lazy module its shapes.
    inventory = loaded.inventory()
    report = summarize(name, inventory).with_trace(ran)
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


def _read(subject: Subject, static: bool) -> Inventory | None:
    if subject.options.fake and not static and subject.code_source == "folder":
        return None  # the folder need not have any weights
    return subject.stored


def _why_not_build(subject: Subject, stored: Inventory, static: bool) -> str | None:
    if static:
        return STATIC
    if dangerous(stored.pickle_globals) and not (subject.options.trust and stored.modules):
        return "the file is not safe to load"
    if subject.code_source == "config":
        return f"{_WEIGHTS_ONLY}, or lint the whole folder"
    return None if subject.code_source else _WEIGHTS_ONLY
