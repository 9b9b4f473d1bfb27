from collections.abc import Iterator

from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule
from modinspect.rules.strays import strays


@rule("warning", needs="read")
def unregistered_tensor(facts: Facts) -> Iterator[Fault]:
    """A plain tensor attribute that forward reads.

    `.to()`, `.cuda()` and `.half()` leave it behind, so the model fails on its first GPU, and
    `state_dict()` does not save it.

    Use `self.register_buffer(name, tensor)`, with `persistent=False` if it need not be saved.

    Scalars are fine, as are tensors made in forward, and one that forward itself moves with
    `.to(x.device)`.

    Wrong:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.mean = torch.full((8,), 0.5)

            def forward(self, x):
                return x - self.mean

        x = torch.randn(4, 8)

    Right:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.full((8,), 0.5))

            def forward(self, x):
                return x - self.mean

        x = torch.randn(4, 8)
    """
    for first, names in strays(facts, "tensor"):
        yield Fault(
            subjects=names,
            message=f"Forward reads {first.name}, a plain tensor that .to() will leave behind.",
            fix="Use register_buffer, with persistent=False if it need not be saved.",
            owner=first.owner,
        )
