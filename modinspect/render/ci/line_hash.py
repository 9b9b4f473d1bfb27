"""The fingerprint of a source line by which GitHub's code scanning follows an alert."""

import re
from array import array
from collections import Counter
from functools import reduce
from pathlib import Path

_WINDOW = 100
_BASE = 37
_END_OF_FILE = 0xFFFF
_NEWLINE = ord("\n")


def line_hashes(file: Path) -> list[str]:
    """For each line, a hash of the 100 characters from its start on, and a count of its like.

    Blanks are left out, and characters are UTF-16 units. GitHub's upload action computes the same,
    and warns where a file's own fingerprints disagree with it.
    """
    text = re.sub("[ \t]", "", file.read_text(encoding="utf-8", errors="replace"))
    units = [*array("H", text.encode("utf-16"))[1:], _END_OF_FILE, *[0] * _WINDOW]
    starts = [0, *(at + 1 for at, unit in enumerate(units) if unit == _NEWLINE)]
    seen: Counter[int] = Counter()
    hashes = []
    for start in starts:
        number = reduce(lambda n, unit: (n * _BASE + unit) % 2**64, units[start : start + _WINDOW])
        seen[number] += 1
        hashes.append(f"{number:x}:{seen[number]}")
    return hashes
