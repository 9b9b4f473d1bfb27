from itertools import islice
from math import prod

from modinspect.facts.data import Call, Round, Values, pooled
from modinspect.names import grouped
from modinspect.rules.rule import Fault, Faults, rule

_NARROW = 0.02  # 1/255, after a Normalize that divides by 0.2
_LARGE, _HUGE = 100, 1_000


@rule("warning")
def input_scale(rounds: tuple[Round, ...]) -> Faults:
    """Training inputs that are constant, scaled twice, or never scaled.

    `ToTensor` divides by 255 already, so a second division leaves an image almost flat. Pixels from
    0 to 255, or features in the thousands, saturate a first layer that was initialised for values
    near 1.

    Scale the inputs once, to about zero mean and unit variance.

    A model that normalises its own input is fine. Features in the hundreds are a note.

    Example:

        model = nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten())
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for _ in range(4):
            pixels, y = torch.randint(256, (8, 3, 8, 8)), torch.randint(4, (8,))
            optimizer.zero_grad()
      -     F.cross_entropy(model(pixels.float()), y).backward()
      +     F.cross_entropy(model(pixels / 255), y).backward()
            optimizer.step()
    """
    training = (each for each in rounds if each.role == "training")
    calls = [call for each in training for call in each.calls if call.trains]
    # By model and not by line, since a critic also gets what an untrained generator has made.
    off_scale = map(_off_scale, grouped(calls, lambda call: call.callee))
    yield from islice(filter(None, (_constant(calls), *off_scale)), 1)


def _constant(calls: list[Call]) -> Fault | None:
    """All of them, since one part of a model may be given positions alone."""
    inputs = [values for call in calls for values in call.inputs]
    whole = pooled(inputs)
    if len(calls) < 2 or whole is None or not all(each.is_uniform for each in inputs):
        return None
    targets = (label.values for call in calls for label in call.labels)
    is_drawn = any(each.is_drawn for each in inputs)
    if not is_drawn and all(each.min == each.max or each.rows_alike for each in targets):
        return None  # a benchmark
    what = f"{whole.min:.3g} everywhere" if whole.min == whole.max else "one sample, repeated,"
    return Fault(
        message=f"The input of {calls[0].callee} is {what} in all {len(calls)} calls seen, so it "
        "cannot tell the samples apart.",
        fix="Look for where the values are lost: a cast or an integer division after scaling, a "
        "buffer that is never filled, or a __getitem__ that ignores its index.",
        place=calls[0].place,
    )


def _off_scale(line: list[Call]) -> Fault | None:
    given = pooled(call.first_layer for call in line if call.first_layer)
    if given is None or given.min == given.max:
        return None
    size, is_sure = (given.mean**2 + given.std**2) ** 0.5, True
    if _is_scaled_twice(given):
        cause = (
            f"No channel spans more than {given.spread:.2g}, as if it were divided by 255 twice."
        )
        fix = "Divide by 255 once: ToTensor() does it already."
    elif _is_pixels(given):
        cause = "These look like pixels that were never divided by 255."
        fix = "Divide by 255 before any Normalize, in training and in validation."
    elif size > _LARGE:
        cause = "A layer's initial weights suit values near 1."
        fix = "Standardise the inputs with the training set's mean and standard deviation."
        is_sure = size > _HUGE
    else:
        return None
    return Fault(
        message=f"The first layer of {line[0].callee} gets values from {given.min:.3g} to "
        f"{given.max:.4g}. {cause}",
        fix=fix,
        place=line[0].place,
        severity=None if is_sure else "note",
    )


def _is_scaled_twice(given: Values) -> bool:
    is_flattened = prod(given.shape[1:]) >= 64 and given.min >= 0 and 0.5 < given.max * 255 < 1.01
    return is_flattened or (given.is_image and 0 < given.spread <= _NARROW)


def _is_pixels(given: Values) -> bool:
    """Also after a Normalize that was meant for values from 0 to 1."""
    if given.is_image:
        return given.min > -3 and given.mean > 10 and 100 < given.max < 1_200
    return prod(given.shape[1:]) >= 64 and given.min == 0 and 250 <= given.max <= 255
