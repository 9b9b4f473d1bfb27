"""`modinspect params`."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from modinspect.cli.command import CLEAN, FAILED, command
from modinspect.cli.flags import LOADING, RANKS, SHOWING
from modinspect.cli.output import Output
from modinspect.gc_control import collector_paused
from modinspect.settings.options import Typed, choose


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

    order = sort and choose("--sort", sort, ["name", "size", "bytes"])
    subjects = open_subjects(targets or [], typed)
    output.refuse_to_overwrite(subjects)
    subtrees = tree or output.display.depth is not None or output.format == "html"
    models = report_each(subjects, partial(list_model, load=load, stats=stats, subtrees=subtrees))
    output.show(ParamsReport(models=models), dedupe=dedupe, tree=tree, sort=order)
    return FAILED if any(model.error for model in models) else CLEAN
