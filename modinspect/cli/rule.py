"""`modinspect rule`."""

from textwrap import fill, indent
from typing import Annotated

from typer import Argument

from modinspect.cli.command import CLEAN, command
from modinspect.cli.output import Output
from modinspect.settings.options import Typed


@command()
def rule(
    typed: Typed,
    output: Output,
    name: Annotated[str | None, Argument(help="Default: list them all.")] = None,
) -> int:
    """List the lint rules, or explain one."""
    from modinspect.rules import RULES, find_rule

    if name is None:
        width = max(map(len, RULES))
        lines = [f"{r.name:{width}}  {r.severity:7}  {r.summary}" for r in RULES.values()]
        output.write("\n".join(lines) + "\n")
    else:
        found = find_rule(name)
        paragraphs = [f"{found.name} ({found.severity})", found.summary]
        paragraphs += found.explanation.split("\n\n")
        parts = [fill(paragraph, 80, break_on_hyphens=False) for paragraph in paragraphs]
        if example := found.example:
            parts += ["Wrong:", indent(example.wrong, "    ")]
            parts += ["Right:", indent(example.right, "    ")]
        output.write("\n\n".join(parts) + "\n")
    return CLEAN
