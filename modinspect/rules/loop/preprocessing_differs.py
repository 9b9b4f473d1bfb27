from math import prod

from modinspect.facts.data import Round, Values, pooled
from modinspect.rules.rule import Fault, Faults, rule

_FEWEST = 64  # values


@rule("warning")
def preprocessing_differs(rounds: tuple[Round, ...]) -> Faults:
    """Validation's inputs are on another scale than training's.

    Usually one of two pipelines lacks its `Normalize` or its division by 255, or a scaler was
    applied to the training set alone. The score is then far worse than the model is.

    Apply the same scaling to both, with the training set's statistics.

    Augmentation is fine. A smaller difference between images is a note.

    Example:

        model = nn.Linear(16, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            x, y = torch.rand(2, 8, 16) * 255, torch.randint(2, (2, 8))
            optimizer.zero_grad()
            F.cross_entropy(model(x[0] / 255), y[0]).backward()
            optimizer.step()
            with torch.no_grad():
      -         print(F.cross_entropy(model(x[1]), y[1]))
      +         print(F.cross_entropy(model(x[1] / 255), y[1]))
    """
    training = [each for each in rounds if each.role == "training"]
    trained = _inputs(training)
    # The first batches of an unshuffled loader may be unlike the rest.
    is_sampled = all(each.loader is None or each.loader.order == "shuffled" for each in training)
    for each in (each for each in rounds if each.role == "validation"):
        for key, held_out in _inputs([each]).items():
            usual = trained.get(key)
            if usual and (level := _difference(usual, held_out, is_sampled=is_sampled)):
                yield Fault(
                    message=f"In validation {key[0]} gets values {_range(held_out)}, but in "
                    f"training {_range(usual)}.",
                    fix="Scale and normalise both in the same way, with the training set's "
                    "statistics.",
                    place=each.loader.place if each.loader else each.place,
                    severity="note" if level == 1 else None,
                )
                return


def _inputs(rounds: list[Round]) -> dict[tuple[str, int], Values]:
    """The main input of each model, by the model and its number of axes."""
    found: dict[tuple[str, int], list[Values]] = {}
    for each in rounds:
        for call in each.calls:
            is_judged = call.trains if each.role == "training" else call.scored
            main = max(call.inputs, key=lambda v: (v.is_drawn, len(v.shape) == 4), default=None)
            if main and "float" in main.dtype and (main.is_drawn or is_judged):
                found.setdefault((call.callee, len(main.shape)), []).append(main)
    wholes = {key: pooled(batches) for key, batches in found.items()}
    return {key: v for key, v in wholes.items() if v and v.std and v.counted >= _FEWEST}


def _difference(usual: Values, held_out: Values, *, is_sampled: bool) -> int:
    """2 if it is plain, 1 if it may be, or 0. A validation's first samples may be of one class."""
    ratios = held_out.std / usual.std, (held_out.max - held_out.min) / (usual.max - usual.min)
    wider, narrower = min(ratios), 1 / max(ratios)
    if usual.is_image:
        # Augmentation can widen the training's range, but does not narrow it.
        if narrower >= 4 or wider >= 2 or _only_one_is_normalised(usual, held_out):
            return 2
        return int(narrower >= 2 and held_out.min < 0)
    is_wide = prod(usual.shape[1:]) >= _FEWEST
    if max(wider, narrower) >= 30 or (is_wide and _only_one_is_normalised(usual, held_out)):
        return 2
    is_beyond = abs(held_out.mean - usual.mean) >= 5 * usual.std and _is_standardised(usual)
    return 2 if is_sampled and (wider >= 4 or is_beyond) else 0


def _is_standardised(values: Values) -> bool:
    return abs(values.mean) < 0.3 and 0.7 < values.std < 1.4


def _only_one_is_normalised(*both: Values) -> bool:
    """Added noise also goes below zero, but leaves the mean where it was."""
    normalised, plain = sorted(both, key=lambda each: each.min)
    if not (normalised.min < -0.3 and plain.min >= 0 and 0.3 < plain.max <= 1):
        return False
    shift = abs(normalised.mean - plain.mean) / plain.std
    return shift > 1.5 or (shift > 0.25 and normalised.std > 1.8 * plain.std)


def _range(values: Values) -> str:
    moments = f"mean {values.mean:.3g}, std {values.std:.3g}"
    return f"from {values.min:.3g} to {values.max:.3g} ({moments})"
