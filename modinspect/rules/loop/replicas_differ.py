from modinspect.facts.training import Replica
from modinspect.rules.rule import Fault, Faults, Unchecked, rule

UNLIKE = "the ranks start from different weights, and no DDP or FSDP joins them"
_WORDS = {
    "bypassed": (
        "The ranks hold different values for these weights: this line calls the inner module and "
        "not its DistributedDataParallel, so gradients are not averaged.",
        "Call the DistributedDataParallel wrapper itself.",
    ),
    "alone": (
        "The ranks hold different values for these weights: this line changes the gradients, and "
        "only some ranks run it.",
        "Clip or scale the gradients on every rank.",
    ),
    "unwrapped": (
        "The ranks start from the same weights and drift apart: nothing averages their gradients.",
        "Wrap the model in DistributedDataParallel.",
    ),
    "other": (
        "The ranks hold different values for these weights after the same steps.",
        "Make every rank do the same between backward() and step(), with the same learning rate, "
        "and run the last backward pass of a step outside no_sync().",
    ),
}


@rule("error", reads=("values",))
def replicas_differ(replicas: tuple[Replica, ...]) -> Faults:
    """A replicated weight that differs between ranks after a step.

    Each rank then trains a model of its own on a part of the data, and the checkpoint is only rank
    0's. The usual causes are a call of `ddp.module` in place of `ddp`, and clipping gradients on
    one rank alone.

    Call the wrapper, and do the same on every rank between `backward()` and `step()`.

    Shards are not compared, nor are buffers such as BatchNorm's statistics.

    Example:

        # torchrun --nproc-per-node 2 -m modinspect run example.py
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(torch.distributed.get_rank())
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
      -     model.module(torch.randn(8, 4)).square().mean().backward()
      +     model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    for each in replicas:
        if not each.comparable:
            yield Unchecked(UNLIKE, model=each.model)
        elif each.differing:
            cause, place = "other" if each.wrapped else "unwrapped", each.called_at
            if each.bypassed:
                cause = "bypassed"
            elif len(each.scaled_at) > 1:
                cause, place = "alone", min(filter(None, each.scaled_at))
            message, fix = _WORDS[cause]
            yield Fault(
                subjects=each.differing, message=message, fix=fix, place=place, model=each.model
            )
