from modinspect.facts.behaviour import Rounded
from modinspect.names import grouped, parent, pattern
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("warning")
def rounded_index(facts: Facts, rounded: tuple[Rounded, ...]) -> Faults:
    """Whole numbers are cast to a float type that cannot hold them.

    bfloat16 has every whole number up to 256, and float16 up to 2,048. Beyond that, neighbouring
    positions become equal, and a rotary or sinusoidal embedding cannot tell them apart. It happens
    when positions follow the dtype of a model that was cast, or meet a product under autocast.

    Compute positions and their angles in float32, with autocast off, and cast the result.

    Only evenly spaced numbers count. To show it, give an input of the real length, with `--dtype`
    or `--autocast`.

    Example:

        class Net(nn.Linear):
            def forward(self, x):
      -         positions = torch.arange(x.shape[1]).to(x.dtype)
      -         return super().forward(x) + positions.sin()[:, None]
      +         positions = torch.arange(x.shape[1]).float()
      +         return super().forward(x) + positions.sin().to(x.dtype)[:, None]

        model, x = Net(4, 4).bfloat16(), torch.randn(2, 600, 4).bfloat16()
    """
    for alike in grouped(rounded, lambda each: pattern(each.name)):
        first = alike[0]
        does = f"{first.name} holds" if first.in_buffer else f"{facts.call_name(first.name)} puts"
        yield Fault(
            subjects=tuple(each.name for each in alike),
            message=f"{does} whole numbers up to {first.largest:,} in {first.dtype}, which merges "
            f"neighbours above {first.exact_up_to:,}.",
            fix="Keep positions as integers or in float32, with autocast off, and cast the result.",
            owner=parent(first.name) if first.in_buffer else first.name,
        )
