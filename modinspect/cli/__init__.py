"""The command line: one file a command, options in, exit code out."""

import io
import sys

from modinspect.gc_control import collect_seldom


def main(arguments: list[str] | None = None) -> None:
    """Without `arguments`, this is the whole process, which may then start others."""
    collect_seldom()  # before the imports, which are most of a short command's time
    from modinspect.cli.app import build_app
    from modinspect.cli.help import COMMANDS
    from modinspect.jobs import isolation

    isolation.wanted = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Building only the command that was named keeps start-up short.
    named = tuple(name for name in COMMANDS if arguments[:1] == [name])
    build_app(named or tuple(COMMANDS))(arguments, prog_name="modinspect")
