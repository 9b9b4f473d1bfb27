"""What to do with weights that no known architecture takes."""

from pathlib import Path

from modinspect.compare.mismatch import explain
from modinspect.paths import shown
from modinspect.recognition.near import nearest
from modinspect.recognition.own_classes import own_classes
from modinspect.recognition.shapes import shapes_of, stores_layers
from modinspect.recognition.wording import command, title
from modinspect.report.inventory import Inventory

_MOST_CLASSES = 3


def advice(target: str, path: Path | None, stored: Inventory, key: str | None) -> list[str]:
    """Lines that follow "so nothing ran". The user's own class is the best answer there is."""
    if commands := own_commands(target, path, stored, key):
        which = "this class" if len(commands) == 1 else "these classes"
        return [f"They fit {which} in your project. Run:", *(f"  {line}" for line in commands)]
    by_hand = "To run it, name the model's class: --model model.py:MyModel"
    miss = nearest(shapes_of(stored))
    if miss is None:
        return [by_hand]
    where = f" under {miss.prefix}*" if miss.prefix else ""
    lines = [f"They are close to {title(miss.match)}{where}, but differ from it."]
    lines += [f"  {sentence}" for sentence in explain(miss.mismatch)]
    lines.append(by_hand)
    if miss.part:
        lines.append(
            f"To run the part that fits: {command(target, miss.part.spec, miss.part.init, key)}"
        )
    return lines


def own_commands(target: str, path: Path | None, stored: Inventory, key: str | None) -> list[str]:
    """For each of the project's classes that fits. An argument left to the user is `NAME=VALUE`."""
    # The loader takes the arguments that the checkpoint itself stores.
    known = {name for section in stored.arguments.values() for name in section}
    commands = []
    for own in own_classes(shapes_of(stored), path)[:_MOST_CLASSES]:
        unknown = (name for name in own.needs if name not in known and name not in stored.arguments)
        init: dict[str, object] = {
            n: size for n, size in own.init.items() if n.rpartition(".")[2] not in known
        }
        init |= {} if stores_layers(stored) else dict.fromkeys(unknown, "VALUE")
        assumed = [name for name in own.assumed if name in init]
        remark = f"  # shapes do not tell {assumed[0]}" if assumed else ""
        commands.append(command(target, f"{shown(own.path)}:{own.name}", init, key) + remark)
    return commands
