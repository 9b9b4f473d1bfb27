"""The shape that a docstring, a comment or an annotation gives an argument, such as `(B, T, C)`."""

import re
from collections.abc import Sequence

from modinspect.runtime.inputs.stated import Stated
from modinspect.runtime.model.specs import BATCH, LENGTH, Spec

_IN_BRACKETS = re.compile(r"(?<![\w\]])[(\[]((?:[^()\[\]`:]|\([^(),]*\))+)[)\]]")
_JOINED_BY_X = re.compile(r"\b[BN](?: ?x ?(?:[A-Z]\w{0,2}?|\d+)){1,4}\b")
_ANNOTATED = re.compile(r"\w\[(?:[\w.]+, )?['\"]([\w ]+)['\"]\]")  # Float[Tensor, "b n d"]
_NO_SHAPE = re.compile(
    r"tensor|optional|default|none|\b(int|float|bool|or|the|e\.g)\b|\.\.\.|^[*'\"]"
)
_BATCH = re.compile(r"b|bs|bsz|(n_|num_)?batch\w*|batch size")
_SIDE = re.compile(r"(\w+_)?(h|w|height|width)(_?(in|\d))?")
_WIDTH = re.compile(r"[cdef]|[cdef]_?in|.*(chan|feat|dim|hidden|embed|mel|freq|size).*")


def documented_axes(text: str, name: str) -> list[str]:
    """The words for the axes of the argument `name`. Empty if the text gives none."""
    entry = rf"^( *)(?:[-*] +|:param +)?[`*]*{re.escape(name)}[`*]* *[(:,=-](.*(?:\n\1 +\S.*)*)"
    for match in re.finditer(entry, text, re.MULTILINE):
        said = " ".join(match[0].split()).partition(name)[2]
        groups = [found.split() for found in _ANNOTATED.findall(said)]
        groups += [found.split(",") for found in _IN_BRACKETS.findall(said) if "," in found]
        groups += [found.split("x") for found in _JOINED_BY_X.findall(said)]
        shapes = [[word.strip().lower() for word in group if word.strip()] for group in groups]
        shapes = [s for s in shapes if 0 < len(s) <= 5 and not any(map(_NO_SHAPE.search, s))]
        if shapes:
            # A text that allows for one sample alone gives the shape of a batch too.
            return next((s for s in shapes if s[0] == "n" or _BATCH.fullmatch(s[0])), shapes[0])
    return []


def with_axes(words: Sequence[str], guess: Spec, stated: Stated, batch: int = BATCH) -> Spec:
    """The guess, laid out as the words say. It supplies the sizes that they leave open."""
    fixed = [size for axis, size in enumerate(guess.shape) if axis and axis not in guess.stretch]
    stretched = [guess.shape[axis] for axis in guess.stretch]
    has_batch = any(map(_BATCH.fullmatch, words))
    has_channels = any(word == "c" or "chan" in word for word in words)
    shape, stretch = list[int](), list[int]()
    for axis, word in enumerate(words):
        if word.isdigit():
            size = max(int(word), 1)
        elif _BATCH.fullmatch(word) or (word == "n" and not has_batch):
            size = batch
        elif named := len(word) > 1 and stated.size(re.escape(word.removeprefix("config."))):
            size = named
        elif _SIDE.fullmatch(word) or (word == "d" and has_channels):
            size = stretched[-1] if len(stretched) > 1 else 32
            stretch.append(axis)
        elif _WIDTH.fullmatch(word) and not re.match("n(um)?_.*features", word):
            size = fixed[0] if fixed else 1
        else:
            size = stretched[0] if len(stretched) == 1 else LENGTH
            stretch += [] if any(map(_SIDE.fullmatch, words)) else [axis]
        shape.append(size)
    if 0 in stretch and not (len(stretch) == 1 and has_batch):
        stretch.remove(0)  # elsewhere, a first axis that stretches comes before a batch
    return Spec(guess.name, tuple(shape), guess.dtype, tuple(stretch))
