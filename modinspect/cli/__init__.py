"""The command line: one file a command, options in, exit code out."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from modinspect.cli.help import COMMANDS, GroupedHelp
from modinspect.gc_control import collect_seldom
from modinspect.jobs import isolation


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
        register(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def main(arguments: list[str] | None = None) -> None:
    """Without `arguments`, this is the whole process, which may then start others."""
    isolation.wanted = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    collect_seldom()
    # Building only the command that was named keeps start-up short.
    named = tuple(name for name in COMMANDS if arguments[:1] == [name])
    build_app(named or tuple(COMMANDS))(arguments, prog_name="modinspect")
