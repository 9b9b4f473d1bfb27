from itertools import pairwise
from math import prod

from modinspect.facts import Place
from modinspect.facts.data import Call, Round, SameDraws, varies
from modinspect.names import grouped
from modinspect.rules.rule import Fault, Faults, rule

_STEPS = 3
_INDICES = 12  # that two shuffles do not share by chance


@rule("warning")
def repeated_batch(rounds: tuple[Round, ...], draws: tuple[SameDraws, ...]) -> Faults:
    """The same batch, order or augmentations again and again.

    `next(iter(loader))` starts the loader anew at each call, and a loop may pass the model a
    variable that is left over from another. Without `set_epoch`, a `DistributedSampler` gives each
    epoch the same order. Each worker gets a copy of the data set, with its generators and, if it is
    a stream, with all its samples.

    Iterate over the loader once for each epoch, call `set_epoch`, seed once, and give each worker
    its own seed and shard.

    Full-batch training, a fixed probe that is not scored, and several steps on one batch are fine.

    Example:

        loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8)
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      - for _ in range(8):
      -     x = next(iter(loader))
      + for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    """
    used = [each for each in rounds if each.role != "other"]
    training = [each for each in used if each.role == "training"]
    faults = [] if any(each.loader for each in training) else [_without_loader(training)]
    for alike in grouped(used, lambda each: (each.role, each.loader, each.place)):
        faults.append(_from_loader(alike) or _from_workers(alike[0]))
    if not any(faults):
        faults += map(_same_order, grouped(training, lambda each: each.place))
    faults += map(_same_draws, draws)
    yield from {fault.place: fault for fault in faults if fault}.values()


def _lines(rounds: list[Round]) -> list[list[Call]]:
    """The calls that train or are scored. Constant inputs are another rule's."""
    calls = ((each.role, call) for each in rounds for call in each.calls)
    wanted = (call for role, call in calls if (call.trains if role == "training" else call.scored))
    varied = (call for call in wanted if not all(each.is_uniform for each in call.inputs))
    return grouped(varied, lambda call: (call.callee, call.place))


def _drawn(call: Call) -> tuple[object, ...]:
    """Empty if its main input is not the loader's, as a whole graph or a generator's noise."""
    main = max(call.inputs, key=lambda each: prod(each.shape))
    return tuple(each.digest for each in call.inputs if each.is_drawn and main.is_drawn)


def _from_loader(rounds: list[Round]) -> Fault | None:
    first, loader = rounds[0], rounds[0].loader
    lines = [line for line in _lines(rounds) if all(map(_drawn, line))]
    if not lines or loader is None or loader.length == 1:
        return None
    if first.role == "validation":  # each starts again from the first batch
        lines = [each for line in lines for each in grouped(line, lambda call: call.step)]
    if any(len(set(map(_drawn, line))) > 1 for line in lines):
        return None
    line = max(lines, key=len)
    batches, steps = len({call.batch for call in line}), len({call.step for call in line})
    if first.is_peek and (batches >= _STEPS or (steps >= _STEPS and first.role == "training")):
        cause = "Only the loader's first batch is ever taken."
        fix = "Loop over the loader, or call iter() once and next() in each step."
    elif max(each.batches for each in rounds) > 1 and batches >= (_STEPS if steps > 1 else 2):
        if loader.size is None and loader.workers > 1:
            return None
        cause = "The loader had moved on each time."
        fix = "Pass the model this loop's batch, and check that the data set is not seeded anew."
    else:
        return None
    return _repeated(first.role, line, cause, fix, first.place if first.is_peek else line[0].place)


def _without_loader(training: list[Round]) -> Fault | None:
    """The same inputs are full-batch training, unless they were meant to be a choice."""
    lines = _lines(training)
    if not lines or any(varies(line) for line in lines):
        return None
    line = lines[0]
    main, draws = line[0].inputs[0], {call.draws for call in line[1:]}
    if len({call.step for call in line}) < _STEPS:
        return None
    if len(draws) == 1 and all(draws):
        cause, fix = "The random indices are the same each time.", "Seed once, before the loop."
    elif main.cut_from and main.cut_from >= 4 * main.shape[0]:
        cause = f"It is the same {main.shape[0]:,} of {main.cut_from:,} rows."
        fix = "Move the slice on in each step."
    else:
        return None
    return _repeated("training", line, cause, fix, line[0].place)


def _repeated(role: str, line: list[Call], cause: str, fix: str, place: Place | None) -> Fault:
    message = f"In {role}, {line[0].callee} got the same batch in all {len(line)} calls seen."
    return Fault(message=f"{message} {cause}", fix=fix, place=place)


def _from_workers(first: Round) -> Fault | None:
    loader = first.loader
    if loader is None or loader.workers < 2 or first.batches < 2:
        return None
    for one, two, *_ in (line for line in _lines([first]) if len(line) > 1):
        if _drawn(one) and _drawn(one) == _drawn(two) and one.batch != two.batch:
            return Fault(
                message=f"The first two of this loader's {loader.workers} workers gave the same "
                "batch, so each sample comes once from every worker.",
                fix="Give each worker its own shard or seed, from get_worker_info().",
                place=loader.place,
            )
    return None


def _same_order(rounds: list[Round]) -> Fault | None:
    for one, two in pairwise(rounds):
        loader, count = one.loader, min(len(one.indices), len(two.indices))
        if not (loader and two.loader and one.calls and two.calls) or loader.order != "shuffled":
            continue
        # A cut keeps it from getting to the line at which it would move on.
        is_held_back = one.was_cut and loader.advances_at_end
        is_next = one.epoch != two.epoch and one.calls[0].life == two.calls[0].life
        is_same = (
            loader.samples == two.loader.samples and one.indices[:count] == two.indices[:count]
        )
        is_random = len(set(one.indices[:count])) >= _INDICES
        is_epoch = loader.length != 1 and not one.is_peek
        if is_epoch and is_next and is_same and is_random and not is_held_back:
            return Fault(
                message=f"{loader.sampler} is meant to shuffle, but epochs {one.epoch} and "
                f"{two.epoch} begin with the same {count} samples in the same order.",
                fix="Call the sampler's set_epoch(epoch) before each epoch."
                if loader.has_set_epoch
                else "Seed once, before the first epoch, or with another seed for each.",
                place=one.place,
            )
    return None


def _same_draws(draws: SameDraws) -> Fault:
    return Fault(
        message=f"The first two of this loader's {draws.workers} workers drew the same numbers "
        f"from {draws.generator}, so they give the same augmentations.",
        fix="Seed it in each worker from torch.utils.data.get_worker_info().seed.",
        place=draws.place,
    )
