"""`modinspect params`."""

import os
import shlex
from functools import partial
from typing import Annotated

from typer import Argument, Option

from modinspect.cli.command import CLEAN, FAILED, command
from modinspect.cli.flags import LOADING, RANKS, SHOWING
from modinspect.cli.output import Output
from modinspect.errors import InspectError
from modinspect.gc_control import collector_paused
from modinspect.settings.options import Typed, choose
from modinspect.settings.targets import names_hub
from modinspect.subject import Subject

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@command(*LOADING, *RANKS, *SHOWING)
@collector_paused()
def params(
    typed: Typed,
    output: Output,
    targets: Annotated[
        list[str] | None,
        Argument(help="Files, folders, file.py:name, package.module:name or hf:NAME."),
    ] = None,
    dedupe: Annotated[
        bool, Option("--dedupe", help="Each tensor once, then what is shared.")
    ] = False,
    tree: Annotated[bool, Option("--tree", help="The hierarchy, with each part's share.")] = False,
    sort: Annotated[
        str | None, Option("--sort", help="Default: as stored.", metavar="name|size|bytes")
    ] = None,
    stats: Annotated[
        bool, Option("--stats", help="Read the values: range, mean, zeros, NaN and infinity.")
    ] = False,
    load: Annotated[
        bool, Option("--load", help="Build the model, and name the stored tensors it does not use.")
    ] = False,
) -> int:
    """List every tensor. A file is read without torch, and nothing in it runs."""
    from modinspect.jobs.discovery import open_subjects
    from modinspect.jobs.each import report_each
    from modinspect.jobs.params import list_model
    from modinspect.report.model import ParamsReport

    subjects = open_subjects(targets or [], typed)
    output.refuse_to_overwrite(subjects)
    if output.path and output.path.suffix.lower() in _WEIGHTS_SUFFIXES:
        source = shlex.quote(targets[0]) if targets else "SOURCE"
        raise InspectError(
            f"params writes a table, and {output.path} is named like weights. To write those: "
            f"modinspect convert {source} -o {shlex.quote(str(output.path))}"
        )
    order = sort and choose("--sort", sort, ["name", "size", "bytes"])
    subtrees = tree or output.display.depth is not None or output.format == "html"
    listing = partial(list_model, load=load, stats=stats, subtrees=subtrees)
    models = report_each(subjects, listing, apart=load or any(map(_runs_code, subjects)))
    output.show(ParamsReport(models=models), dedupe=dedupe, tree=tree, sort=order)
    return FAILED if any(model.error for model in models) else CLEAN


def _runs_code(subject: Subject) -> bool:
    """A file that is only read needs no process of its own, and its many rows are slow to send."""
    options = subject.options
    is_read = os.path.exists(subject.name) or names_hub(subject.name)
    return bool(options.model or options.fake) or not is_read
