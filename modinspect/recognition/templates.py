"""Matches stored shapes to transformers' common classes.

tools/index_transformers.py writes the templates. Each line of their file is a key that the
class always saves, a tab, and a `Template` as JSON.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from modinspect.recognition.shapes import Shapes, unzipped

TEMPLATES = Path(__file__).with_name("transformers.tsv.gz")
# What older releases saved, and transformers now passes over.
STALE = (
    "position_ids",
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    "EncDecAttention.relative_attention_bias.weight",
)


class Template(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one class saves, in terms of the fields of its config."""

    name: str
    init: dict[str, Any] = {}  # the settings that decide which keys there are
    tensors: dict[str, list[str | int]]  # `*` is each layer; a dimension is 2, `field` or `3*field`
    stacks: dict[str, str]  # the prefix of numbered layers -> the field that counts them
    ties: list[list[str]] = []  # a file may hold any one of each
    heads: dict[str, str] = {}  # a field that counts attention heads -> the width that they share
    defaults: dict[str, Any]
    typical: tuple[dict[str, int], ...] = ()  # sizes that set it apart from a class with its keys

    def marker(self) -> str:
        return [key for key in self.tensors if "*" in key][-1].replace("*", "0")

    def sizes_in(self, shapes: Shapes) -> dict[str, int]:
        """Each field's value, from the first stored tensor that has it."""
        sizes = {}
        for prefix, field in self.stacks.items():
            keys = [key for key in self.tensors if key.startswith(f"{prefix}*")]
            absent = (n for n in count() if all(k.replace("*", str(n)) not in shapes for k in keys))
            sizes[field] = next(absent)
        for key, dims in self.tensors.items():
            for dim, size in zip(dims, shapes.get(key.replace("*", "0"), ()), strict=False):
                if isinstance(dim, str) and "*" not in dim:
                    sizes.setdefault(dim, size)
        return sizes

    def expected(self, sizes: dict[str, int], stored: Shapes) -> Shapes:
        """What the class saves with these sizes, less the tied names that the file leaves out."""
        shapes: Shapes = {}
        for key, dims in self.tensors.items():
            shape = tuple(self._size(dim, sizes) for dim in dims)
            prefix, star, rest = key.partition("*")
            if star:
                layers = range(sizes[self.stacks[prefix]])
                shapes |= {f"{prefix}{layer}{rest}": shape for layer in layers}
            else:
                shapes[key] = shape
        for tie in self.ties:
            kept = [key for key in tie if key in stored] or tie[:1]
            for key in set(tie).difference(kept):
                del shapes[key]
        return shapes

    def _size(self, dim: str | int, sizes: dict[str, int]) -> int:
        if isinstance(dim, int):
            return dim
        factor, _, field = dim.rpartition("*")
        return int(factor or 1) * sizes.get(field, self.defaults.get(field, 0))


def templates_for(shapes: Shapes) -> Iterator[Template]:
    """Those worth comparing, in the order of the file, which has the commoner classes first."""
    for line in unzipped(TEMPLATES).splitlines()[1:]:
        marker, _, text = line.partition(b"\t")
        key = marker.decode()
        if key in shapes or key.replace("LayerNorm.bias", "LayerNorm.beta") in shapes:
            yield json.decode(text, type=Template)


def modernised(shapes: Shapes) -> Shapes:
    """As transformers reads a file that an older release saved."""
    return {
        key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): shape
        for key, shape in shapes.items()
        if not key.endswith(STALE)
    }
