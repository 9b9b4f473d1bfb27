from itertools import islice

from modinspect.facts.data import Learning, Loader, Round
from modinspect.rules.rule import Fault, Faults, rule

# The share of a validation's samples. Two sets may hold a few duplicates by accident.
_SAME_INDEX, _SAME_CONTENT = 0.02, 0.1
_NO_BACKWARD = "Run validation under torch.no_grad(), with no backward() and no step()."


@rule("warning")
def validation_leak(rounds: tuple[Round, ...], learning: tuple[Learning, ...]) -> Faults:
    """The weights train on the samples that validate them.

    The score then says nothing of new data. Both loaders may read one data set or overlapping parts
    of it, a model may be kept from one fold to the next, or validation may itself run backward.

    Split once, build a new model and optimizer for each fold, and validate under `torch.no_grad()`.

    Scoring the training set beside a real validation is fine, and so is meta-learning. It is a note
    if the script seems to evaluate again after the training. Samples are compared only for a
    `DataLoader`.

    Example:

        # modinspect run example.py
        data = torch.utils.data.TensorDataset(torch.randn(80, 4), torch.randn(80, 2))
        train, held_out = torch.utils.data.random_split(data, [64, 16])
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            for x, y in torch.utils.data.DataLoader(train, 8, shuffle=True):
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
            with torch.no_grad():
      -         for x, y in torch.utils.data.DataLoader(train, 8):
      +         for x, y in torch.utils.data.DataLoader(held_out, 8):
                    print(F.mse_loss(model(x), y))
    """
    learns = (_learns(each, rounds) for each in learning)
    faults = (*learns, _trains_on_both(rounds), _across_folds(rounds), _on_training_set(rounds))
    yield from islice(filter(None, faults), 1)


def _shared(held_out: Loader | None, trained: Loader | None) -> tuple[int, int] | None:
    """How many samples two loaders have in common, and how many of the first were compared."""
    if held_out is None or trained is None:
        return None
    ours, theirs = held_out.samples, trained.samples
    pairs = (
        (ours.positions, theirs.positions, _SAME_INDEX),
        (ours.contents, theirs.contents, _SAME_CONTENT),
    )
    for own, other, share in pairs:
        if (count := len(own & other)) >= max(2, share * min(len(own), len(other))):
            return count, len(own)
    return None


def _is_other_data(one: Loader | None, two: Loader | None) -> bool:
    if one is None or two is None or one is two or _shared(one, two):
        return False
    return (one.place, one.size) != (two.place, two.size)  # or else it may be made anew each epoch


def _learns(seen: Learning, rounds: tuple[Round, ...]) -> Fault | None:
    own, trained = (None if at is None else rounds[at] for at in (seen.round, seen.trained_round))
    if own and trained and (own.loader or trained.loader):
        # After a real validation, eval mode is more likely a forgotten train().
        has_other = any(
            each.role == "validation" and each.loader is not own.loader for each in rounds
        )
        is_aside = own.loader is None and seen.resumes and not seen.moves_inputs
        is_apart = _is_other_data(own.loader, trained.loader) and (seen.resumes or not has_other)
        is_validation = is_aside or is_apart
    else:
        is_validation = seen.resumes and seen.place != seen.trained_at and not seen.moves_inputs
    if not is_validation:
        return None
    how = "the optimizer steps on them" if seen.steps else "the next step of training uses them"
    return Fault(
        message=f"This looks like validation, in eval mode and on other data, but it computes "
        f"gradients and {how}.",
        fix=_NO_BACKWARD,
        place=seen.backward_at,
        explains_all=True,
    )


def _trains_on_both(rounds: tuple[Round, ...]) -> Fault | None:
    """One function may serve both phases, and leave the model in train mode."""
    training = [each for each in rounds if each.role == "training" and each.loader and each.calls]
    if len(training) < 2 or any(each.role == "validation" for each in rounds):
        return None
    first, second, *later = training
    large, small = first.loader, second.loader
    if not (large and small and large.size and small.size and _is_other_data(small, large)):
        return None
    looks_held_out = (large.order, small.order) == ("shuffled", "sequential")
    takes_turns = not any(_is_other_data(each.loader, large) for each in later[:1])
    one, two = first.calls, second.calls
    is_same_task = (one[0].life, one[0].callee) == (two[0].life, two[0].callee)
    follows = max(call.step for call in one) < two[0].step and two[0].trains
    if not (
        looks_held_out and 2 * small.size <= large.size and takes_turns and is_same_task and follows
    ):
        return None
    return Fault(
        message=f"After an epoch on {large.size:,} shuffled samples, the weights also train on "
        f"{small.size:,} others in stored order. This looks like the only validation.",
        fix=_NO_BACKWARD,
        place=second.place,
        explains_all=True,
    )


def _trained_before(rounds: tuple[Round, ...], at: int) -> list[Round]:
    """The passes that trained the weights which this one calls."""
    lives = {call.life for call in rounds[at].calls}
    training = (each for each in rounds[:at] if each.role == "training")
    return [each for each in training if any(c.trains and c.life in lives for c in each.calls)]


def _across_folds(rounds: tuple[Round, ...]) -> Fault | None:
    validations = [(at, each) for at, each in enumerate(rounds) if each.role == "validation"]
    for at, each in validations:
        *earlier, latest = _trained_before(rounds, at) or [each]
        # What makes it a fold: the samples that validated before now train.
        swapped = (_shared(old.loader, latest.loader) for i, old in validations if i < at)
        if earlier and not _shared(each.loader, latest.loader) and any(swapped):
            for count, of in filter(None, (_shared(each.loader, old.loader) for old in earlier)):
                return Fault(
                    message=f"These weights were kept from an earlier split, in which they trained "
                    f"on {count:,} of the {of:,} validation samples compared.",
                    fix="Build a new model and optimizer for each fold, or split only once.",
                    place=each.place,
                )
    return None


def _on_training_set(rounds: tuple[Round, ...]) -> Fault | None:
    training = [each for each in rounds if each.role == "training"]
    leaks: list[tuple[Round, tuple[int, int], Loader | None]] = []
    for at, each in enumerate(rounds):
        if each.role != "validation" or not each.calls or each.is_peek:
            continue
        # An averaged copy, or a check before the first step, has no training of its own.
        own = _trained_before(rounds, at) or training
        if not own or not (shared := _shared(each.loader, own[-1].loader)):
            return None
        leaks.append((each, shared, own[-1].loader))
    is_scored = any(call.scored for each, *_ in leaks for call in each.calls)
    for each, (count, of), trained in leaks[-1:]:
        if each.loader is None or trained is None or (each.loader is trained and not is_scored):
            return None  # it may be computing features
        is_split = trained.samples.is_whole and count < 0.9 * min(of, trained.size or of)
        is_sure = each.is_declared or (is_scored and not each.more_follows) or is_split
        return Fault(
            message=f"The only validation seen runs on samples that the weights train on: "
            f"{count:,} of the {of:,} compared.",
            fix="Split the data once, and build this loader from what training leaves out.",
            place=each.place if each.loader is trained else each.loader.place,
            severity=None if is_sure else "note",
        )
    return None
