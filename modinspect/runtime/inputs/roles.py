"""The shapes that an argument's name suggests, the likeliest first."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from modinspect.runtime.inputs.layers import Layers
from modinspect.runtime.model.specs import BATCH, LENGTH, SAMPLE_RATE, Spec

Shape = tuple[int, ...]

NODES = 12


def _words(words: str) -> re.Pattern[str]:
    """A name that ends in one of these words, and perhaps in a number."""
    return re.compile(rf"(^|_)({words})_?\d*$")


WHOLE_NUMBERS = _words("ids?|idx|indices|index|tokens?|labels?|lengths?|lens?")
REAL_NUMBERS = re.compile(r"^z$|noise|latent|image|img|pixel|feat|cont(?!ext)|numer|_num$|dense")
MASK = re.compile(r"masks?$|^pad(ding)?$")
LENGTHS = _words("lengths?|lens?")
TARGETS = re.compile(r"^(targets?|labels?|y|y_true|gt|ground_truth|annotations)$")
EDGES = _words("edge_index|edges|edge_idx")
NOISE_LEVEL = _words("t|times?|sigmas?|noise_level")
CONTEXT = _words("context|memory|encoder_hidden_states|enc(oder)?_out(put)?s?|text_embeds")
_STEP = _words("time_?steps?|steps?|class(es)?|class_labels|class_ids?|offsets|speakers?|sid")
_IMAGE = re.compile(r"(^|_)(im|img|image|photo|pixel|rgb)s?(\d|_|$)")
_VIDEO = _words("videos?|clips?|frames")
_AUDIO = _words("wavs?|wave|waveforms?|audios?|audio_data|signal|speech|mix|mixture")
_TEXT = re.compile(r"(^|_)(text|txt|caption|token|word|ids|cat|categ|categorical)s?$")
_OBSERVATION = _words("obs|observations?|states?")
_POINTS = _words("pos|coords?|coors|coordinates|xyz|points|positions")
_LIKE_THE_DATA = _words("(observed|missing|insample|indicating)_mask")
_OF_NODES = re.compile(r"^(batch|z|node_type|atomic_numbers)$")


class Roles:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def leading(
        self, role: str, rank: int | None, others: Sequence[str], taken: Sequence[Spec]
    ) -> list[Spec]:
        """For the first input. `others` are the roles of the rest; its layer asks for `taken`."""
        layers, stated = self._layers, self._layers.stated
        asked = [*taken, *layers.first_inputs()]
        whole = [stated.shape] if stated.shape else []
        if whole and asked and len(asked[0].stretch) == len(whole[0]):
            whole = [(asked[0].shape[1], *whole[0])]  # it states only the sides
        whole += filter(None, [_shape_of(stated.space("observation_space"), role)])
        specs = [Spec(None, (BATCH, *shape)) for shape in whole]
        if stated.length and not stated.sides and not layers.starts_with_ids():
            if stated.series:
                specs.append(Spec(None, (BATCH, stated.length, stated.series), None, (1,)))
            if tracks := stated.size("n_chans"):
                specs.append(Spec(None, (BATCH, tracks, stated.length), None, (2,)))
        specs += [*layers.cut_into_patches(), *self._by_content(role, asked), *asked[:1]]
        if stated.sides or stated.side_for_patches(None):
            specs.append(layers.image())
        specs += [*asked, *layers.fallbacks(), layers.video(), *_waveforms()]
        if REAL_NUMBERS.search(role) and not _TEXT.search(role):
            specs.sort(key=lambda spec: spec.dtype == "int64")
        if any(map(EDGES.search, others)):
            nodes = [
                Spec(None, (NODES,), "int64") if spec.dtype else Spec(None, (NODES, spec.shape[-1]))
                for spec in asked
            ]
            stated_nodes = [Spec(None, (NODES, stated.channels))] if stated.channels else []
            specs = [*stated_nodes, *nodes, Spec(None, (NODES, LENGTH))]
        elif role == "z" and any(map(_POINTS.search, others)):
            specs.insert(0, Spec(None, (NODES,), "int64"))  # the atoms of a molecule
        if rank == 3 and len(specs[0].shape) == 2 and not specs[0].dtype:
            specs.insert(
                0, Spec(None, (BATCH, stated.length or LENGTH, specs[0].shape[1]), None, (1,))
            )
        specs.sort(key=lambda spec: rank is not None and len(spec.shape) != rank)
        return list(dict.fromkeys(specs))

    def following(
        self, role: str, lead: Spec, *, output: Shape | None = None, waiting: Sequence[Spec] = ()
    ) -> list[Spec]:
        """For an input beside `lead`. `waiting` is what the layers that have not run ask for."""
        lead = replace(lead, name=None, shape=lead.shape or (BATCH,))
        batch = lead.shape[1 if lead.stretch == (0,) else 0]
        like = Spec(None, lead.shape) if REAL_NUMBERS.search(role) and lead.dtype else lead
        content = self._by_content(role, [*waiting, *self._layers.first_inputs(most=50)])
        if _IMAGE.search(role) and len(lead.shape) == 4:
            content.insert(0, like)
        if REAL_NUMBERS.search(role) or CONTEXT.search(role):
            waiting = [spec for spec in waiting if spec.dtype is None]
        if CONTEXT.search(role):
            widths = (spec.shape[-1] for spec in waiting[:2] if len(spec.shape) == 2)
            content += [Spec(None, (BATCH, LENGTH, width), None, (1,)) for width in widths]
        general = [*content, *waiting[:2], like, *waiting[2:]]
        general += [Spec(None, (BATCH,), "int64"), Spec(None, (BATCH,)), self._layers.text()]
        general += [Spec(None, (BATCH, LENGTH)), Spec(None, (BATCH, LENGTH, LENGTH), None, (1,))]
        specs = [*self._by_relation(role, lead, batch, output)]
        if re.match("edge_(attr|feat)", role):
            widths = (spec.shape[-1] for spec in waiting if spec.dtype is None)
            specs[:0] = [Spec(None, (specs[0].shape[0], width)) for width in widths]
        specs += [spec if spec is like else in_batch(spec, batch) for spec in general]
        return list(dict.fromkeys(specs))

    def _by_content(self, role: str, asked: list[Spec]) -> list[Spec]:
        layers = self._layers
        if _VIDEO.search(role):
            video = next((spec for spec in asked if len(spec.shape) == 5), layers.video())
            batch, channels, frames, *sides = video.shape
            return [video, replace(video, shape=(batch, frames, channels, *sides))]
        if _IMAGE.search(role) and not re.search(r"emb|feat|mask|size|ids", role):
            planes = [spec for spec in asked if len(spec.shape) > 3][:1]
            is_front = planes and (planes[0].shape[1] <= 4 or asked[0] == planes[0])
            return planes if is_front else [layers.image(), *planes]
        if _AUDIO.search(role):
            tracks = (s.shape[1] for s in asked[:1] if len(s.shape) == 3 and s.shape[1] <= 2)
            return [
                *(Spec(None, (BATCH, n, SAMPLE_RATE), None, (2,)) for n in tracks),
                *_waveforms(),
            ]
        if _TEXT.search(role) and layers.fewest_rows:
            return [layers.text()]
        return []

    def _by_relation(
        self, role: str, lead: Spec, batch: int, output: Shape | None
    ) -> Iterator[Spec]:
        stated, sides, edges = self._layers.stated, lead.shape[2:], 2 * lead.shape[0]
        spaces = (("observation_space", _OBSERVATION.search(role)), ("action_space", "act" in role))
        for space, named in spaces:
            shape = _shape_of(stated.space(space), role if named else f".{role}")
            if shape is not None:
                yield Spec(None, (batch, *shape), None if shape else "int64")
        if role == "edges" and len(lead.shape) == 3:  # features for each pair of nodes
            yield Spec(None, (*lead.shape[:2], *lead.shape[1:]))
        elif EDGES.search(role):
            yield Spec(None, (2, edges), "int64")
        elif role.startswith("edge_"):
            yield Spec(None, (edges,), "int64" if "type" in role else None)
            yield Spec(None, (edges, LENGTH))
        elif re.match("adj", role):
            yield Spec(None, (*lead.shape[:-1], lead.shape[-2 if len(lead.shape) > 1 else 0]))
        elif _POINTS.search(role):
            yield Spec(None, (*(lead.shape if lead.dtype else lead.shape[:-1]), 3))
        elif role == "bbox" and lead.dtype == "int64":  # where each word is on its page
            yield Spec(None, (*lead.shape, 4), "int64")
        elif role == "token_type_ids" or _LIKE_THE_DATA.search(role):
            yield lead
        elif role == "boxes":
            yield Spec(None, (batch, 1, 4))
        elif role == "keypoints":
            yield Spec(None, (batch, 1, 17, 3))
        elif MASK.search(role):
            yield from [Spec(None, (batch, 1, *sides))] if len(sides) > 1 else []
            yield Spec(None, lead.shape[:2], "bool")
            yield Spec(None, (lead.shape[min(1, len(lead.shape) - 1)],) * 2, "bool")
            yield from _targets(lead, batch, output)
        elif NOISE_LEVEL.search(role):
            yield Spec(None, (batch,), "int64" if role == "times" else None)
            yield Spec(None, (batch, 1))
        elif LENGTHS.search(role) or _STEP.search(role) or _OF_NODES.search(role):
            yield Spec(None, (batch,), "int64")
        elif TARGETS.search(role):
            yield from _targets(lead, batch, output)


def in_batch(spec: Spec, batch: int) -> Spec:
    return replace(spec, shape=(batch, *spec.shape[1:])) if spec.shape[:1] == (BATCH,) else spec


def _targets(lead: Spec, batch: int, output: Shape | None) -> Iterator[Spec]:
    """Classes for each row of the output, or values like it."""
    if output:
        if lead.dtype == "int64" and len(output) == len(lead.shape) + 1:
            yield lead  # the next tokens
        if len(output) == 1 or output[-1] == 1:
            yield Spec(None, output)
        if len(output) > 3:
            yield Spec(None, (output[0], *output[2:]), "int64")  # a class for each pixel
        yield from (Spec(None, output[:-1] or output, "int64"), Spec(None, output))
    yield from (Spec(None, (batch,), "int64"), Spec(None, (batch,)))


def _waveforms() -> list[Spec]:
    shapes = ((BATCH, SAMPLE_RATE), (BATCH, 1, SAMPLE_RATE), (BATCH, 2, SAMPLE_RATE))
    return [Spec(None, shape, None, (len(shape) - 1,)) for shape in shapes]


def _shape_of(space: object, role: str) -> Shape | None:
    """Of a Gym space, or of its part for this role. With a dot in front, only of a part."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        space = {str(key).lower(): part for key, part in parts.items()}.get(role.lstrip("."))
    elif role.startswith("."):
        return None
    shape = getattr(space, "shape", None)
    return tuple(map(int, shape)) if isinstance(shape, tuple) else None
