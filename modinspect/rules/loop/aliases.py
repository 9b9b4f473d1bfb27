"""The part of `aliased-copy` that is about a script's variables."""

import re
from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault


def script_aliases(facts: Facts, copy_name: re.Pattern[str]) -> Iterator[Fault]:
    """A model may well have two variables. It is a fault where only one is named as a copy."""
    evidence = facts.loop.evidence if facts.loop else ()
    aliases = [found for found in evidence if found.topic == "alias"]
    copies = [found for found in aliases if copy_name.fullmatch(found.about.rpartition(".")[2])]
    live = next((found.about for found in aliases if found not in copies), None)
    for found in copies:
        if live and found.place:
            yield Fault(
                subjects=(),
                message=f"`{found.about}` shares all its weights with `{live}`, so it is not a "
                "copy: it changes with every update.",
                fix="Make it with copy.deepcopy, and update it with copy_() or lerp_().",
                place=found.place,
            )
