"""How to load and run one target: the options that commands, config and API have in common."""

from typing import Any, Literal

from msgspec import Struct

Mode = Literal["train", "eval"]


class Options(Struct, frozen=True, kw_only=True):
    """Each field is the command-line option of the same name; `imports` is `--import`."""

    model: str | None = None
    init: dict[str, Any] = {}
    key: str | None = None
    imports: tuple[str, ...] = ()
    trust: bool = False
    fake: bool = False
    device: str | None = None
    world_size: int | None = None
    timeout: float = 120.0

    input: tuple[str, ...] = ()
    value: dict[str, Any] = {}
    input_file: str | None = None
    mode: Mode | None = None
    method: str = "forward"
    backward: bool = True
    seed: int = 0

    ops: bool = False
    cost: bool = False
    time: bool = False
