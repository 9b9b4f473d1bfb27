"""The Typer application that holds the commands."""

from importlib import import_module
from typing import Annotated

import typer

from modinspect.cli.help import COMMANDS, GroupedHelp


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"modinspect {version('modinspect')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """The call tree, shared parameters and faults of a PyTorch model."""


def build_app(commands: tuple[str, ...] = tuple(COMMANDS)) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        # All that follows the script of `run` is the script's.
        settings = {"allow_interspersed_args": name != "run"}
        register = app.command(
            name, cls=GroupedHelp, short_help=COMMANDS[name][0], context_settings=settings
        )
        register(getattr(import_module(f"{__package__}.{name}"), name))
    return app
