"""Regenerates the table of the ties that transformers' classes declare.

python -m tools.index_ties [CACHE_FOLDER]
"""

import re
import sys
from pathlib import Path

import transformers
from huggingface_hub import constants

from modinspect.formats.huggingface import LANGUAGE_MODELS, TIES
from tools import transformers_classes


def main(cache: Path | None) -> None:
    constants.HF_HUB_OFFLINE = True  # some classes would fetch a kernel or a backbone
    transformers.logging.set_verbosity_error()
    rows = [f"# Written by tools/index_ties.py from transformers {transformers.__version__}."]
    for name in transformers_classes.names():
        found = transformers_classes.described(name, cache)
        if found is None:
            continue
        ties = _groups(found["ties"])
        saved = [[found["saved_as"].get(key, key) for key in tie] for tie in ties]
        spellings = dict.fromkeys(" ".join(map("=".join, each)) for each in (ties, saved))
        default = "forced" if found["forced"] else "tied" if found["default"] else "untied"
        if ties or name.endswith(LANGUAGE_MODELS):
            rows += ["\t".join([name, found["model_type"], default, text]) for text in spellings]
    TIES.write_text("\n".join(rows) + "\n", newline="\n")


def _groups(sources: dict[str, str]) -> list[list[str]]:
    """Each begins with the tensor that the others are tied to, and ends with the head."""
    groups: dict[str, list[str]] = {}
    for name in sorted(sources, key=lambda name: ("embed" not in name, name)):
        source = sources[name]
        while sources.get(source, source) != source:
            source = sources[source]
        # Ties between numbered layers depend on more of the config than one flag.
        if all(re.fullmatch(r"([A-Za-z_]\w*\.)+[A-Za-z_]\w*", each) for each in (name, source)):
            groups.setdefault(source, [source]).append(name)
    return list(groups.values())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
