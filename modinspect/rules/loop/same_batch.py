from modinspect.facts.training import Replica
from modinspect.rules.loop.replicas_differ import UNLIKE
from modinspect.rules.rule import CannotCheck, Fault, Faults, rule


@rule("warning")
def same_batch(replicas: tuple[Replica, ...]) -> Faults:
    """Every rank of a data-parallel group gets the same inputs.

    The extra ranks then add nothing to the gradient. Usually the DataLoader has no
    `DistributedSampler`, and all ranks have one seed.

    Use a `DistributedSampler`, or add the rank to the seed of the data.

    Tensor-parallel ranks are meant to get the same inputs, and are not compared.

    Example:

        # torchrun --nproc-per-node 2 -m modinspect run example.py
        torch.distributed.init_process_group("gloo")
      - torch.manual_seed(0)
      + torch.manual_seed(torch.distributed.get_rank())
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    if not any(each.comparable for each in replicas):
        raise CannotCheck(UNLIKE)
    fed = [each for each in replicas if each.comparable and each.same_batches is not None]
    if fed and all(each.same_batches for each in fed):
        yield Fault(
            message="Every rank of the data-parallel group gets the same inputs in every step, so "
            "the other ranks add cost and no data.",
            fix="Give the DataLoader a DistributedSampler, or seed each rank's data differently.",
            place=fed[0].loader_at or fed[0].called_at,
        )
