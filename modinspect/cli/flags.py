"""The flags that several commands share, each declared once."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def _flag(kind: Any, name: str, help: str, default: Any = None, **more: Any) -> tuple[Any, Any]:
    return Annotated[kind, Option(*name.split(), help=help, **more)], default


_Text = str | None
_Texts = list[str] | None

# field of Options, Display or Output -> (annotation for Typer, default)
FLAGS = {
    "model": _flag(_Text, "--model", "The code for a file of weights.", metavar="SPEC"),
    "init": _flag(_Texts, "--init", "An argument for the class or function.", metavar="NAME=VALUE"),
    "key": _flag(_Text, "--key", "The section of a training checkpoint.", metavar="KEY"),
    "imports": _flag(
        _Texts, "--import", "Where a pickled model's classes are.", metavar="FILE_OR_MODULE"
    ),
    "trust": _flag(bool, "--trust", "Let the file run its own Python.", False),
    "fake": _flag(bool, "--fake", "Shapes only: read and allocate no weights.", False),
    "device": _flag(_Text, "--device", "Where to run, such as cuda:0.", metavar="DEVICE"),
    "world_size": _flag(
        int | None, "--world-size", "With --fake: plan for N ranks.", metavar="N", min=1
    ),
    "timeout": _flag(
        float, "--timeout", "Under torchrun: how long to wait for a rank.", 120.0, metavar="SECONDS"
    ),
    "input": _flag(
        _Texts,
        "--input",
        "A tensor for forward, such as 2x3x224x224 or input_ids=1x32:int64.",
        metavar="[NAME=]SHAPE[:DTYPE]",
    ),
    "value": _flag(_Texts, "--value", "Any other argument for forward.", metavar="NAME=VALUE"),
    "input_file": _flag(
        _Text, "--input-file", "Real inputs: a saved tensor, tuple or dict, .npy or .npz."
    ),
    "mode": _flag(_Text, "--mode", "Default: as loaded.", metavar="train|eval"),
    "method": _flag(str, "--method", "The method to run.", "forward", metavar="NAME"),
    "backward": _flag(bool, "--backward/--no-backward", "Run the backward pass too.", True),
    "seed": _flag(int, "--seed", "For inputs, dropout and fresh weights.", 0, metavar="N"),
    "ops": _flag(bool, "--ops", "Show the operators under each call.", False),
    "cost": _flag(bool, "--cost", "Add FLOPs and memory to each call.", False),
    "time": _flag(bool, "--time", "Add measured time to each call.", False),
    "depth": _flag(int | None, "--depth", "Show N levels.", metavar="N", min=0),
    "filter": _flag(_Texts, "--filter", "Show only the names that match.", metavar="GLOB"),
    "all": _flag(bool, "--all", "Show everything: fold and leave out nothing.", False),
    "path": _flag(Path | None, "--output -o", "Write to this file.", metavar="FILE"),
    "verbose": _flag(bool, "--verbose -v", "Add the traceback to an error.", False),
}

LOADING = ("model", "init", "key", "imports", "trust", "fake", "device")
RUNNING = ("input", "value", "input_file", "mode", "method", "seed")
RANKS = ("world_size", "timeout")
SHOWING = ("depth", "filter", "all")


def format_flag(formats: list[str]) -> tuple[Any, Any]:
    return _flag(str, "--format", "Default: text.", "text", metavar="|".join(formats))
