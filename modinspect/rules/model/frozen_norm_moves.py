from modinspect.facts.behaviour import MovingNorms
from modinspect.names import parent
from modinspect.rules.rule import Fault, Faults, rule


@rule("note")
def frozen_norm_moves(names: MovingNorms) -> Faults:
    """A frozen BatchNorm still updates its statistics.

    `requires_grad_(False)` stops its weight and bias. In train mode its running mean and variance
    still follow the new data, so a frozen backbone changes while the head is trained.

    Put the layer in eval mode after every `train()`, best by overriding `train`.

    It is a note because some recipes want that.

    Example:

      - model = nn.Sequential(nn.BatchNorm1d(8).requires_grad_(False), nn.Linear(8, 2))
      + class Frozen(nn.BatchNorm1d):
      +     def train(self, mode=True):
      +         return super().train(False)
      +
      + model = nn.Sequential(Frozen(8).requires_grad_(False), nn.Linear(8, 2))
    """
    if names:
        yield Fault(
            subjects=names,
            message="These layers are frozen, but in train mode their running statistics still "
            "change.",
            fix="To keep them as they are, put them in eval mode after every train().",
            owner=parent(names[0]),
        )
