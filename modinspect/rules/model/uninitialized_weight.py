from modinspect.facts.behaviour import Unfilled
from modinspect.names import parent
from modinspect.rules.rule import Fault, Faults, rule


@rule("warning", reads=("values",))
def uninitialized_weight(names: Unfilled) -> Faults:
    """A weight is made by `torch.empty`, and never filled.

    It holds whatever was in that memory: often zeros, so that all seems well, and now and then NaN
    or a huge number. `torch.Tensor(3, 4)` and `to_empty` leave memory in the same state.

    Initialise it with a function of `nn.init`, or make it with `torch.zeros` or `torch.randn`.

    Only code or a script that builds the model is checked. A weight that a checkpoint or the first
    batch fills is fine, and so is a buffer that forward does not read. `run` checks no buffers.

    Example:

        def build():
            layer = nn.Linear(8, 8)
      -     layer.bias = nn.Parameter(torch.empty(8))
      +     layer.bias = nn.Parameter(torch.zeros(8))
            return layer

        # modinspect lint example.py:build
    """
    if names:
        yield Fault(
            subjects=names,
            message="These were allocated and never filled, so they hold whatever was in memory.",
            fix="Initialise them with a function of nn.init, or make them with torch.zeros.",
            owner=parent(names[0]),
        )
