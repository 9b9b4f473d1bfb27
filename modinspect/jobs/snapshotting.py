"""From a target to its snapshot. Imports torch only for a target that can run."""

from pathlib import Path

from modinspect import formats
from modinspect.baselines import Snapshot, snapshot_of
from modinspect.errors import InspectError
from modinspect.hub_folder import describes_model
from modinspect.jobs import inspection
from modinspect.options import Options
from modinspect.summary import summarize
from modinspect.targets import parse_target


def take_snapshot(target: str, options: Options, *, static: bool = False) -> Snapshot:
    parsed = parse_target(target)
    if not isinstance(parsed, Path) or options.model:
        if static:
            raise InspectError(f"--static runs nothing, and {options.model or target} is code.")
        return run_for_snapshot(target, options)
    if not static and parsed.is_dir() and describes_model(parsed):
        return _run_file(target, options)
    inventory = formats.read_inventory(parsed, options.key)
    if not static and inventory.holds_code:
        return _run_file(target, options)
    if not inventory.entries and not inventory.modules:
        raise InspectError(f"{target} holds no tensors.")
    return snapshot_of(summarize(target, inventory))


def _run_file(target: str, options: Options) -> Snapshot:
    try:
        return run_for_snapshot(target, options)
    except InspectError as error:
        hint = "For a snapshot without the call order, which runs nothing, add --static."
        raise InspectError(f"{error}\n{hint}") from error


def run_for_snapshot(target: str, options: Options) -> Snapshot:
    """A whole step, as lint runs one: without autograd, forward may fail or take another path."""
    report = inspection.trace_model(target, options)
    if report.error:
        raise InspectError(report.error if target in report.error else f"{target}: {report.error}")
    return snapshot_of(report)
