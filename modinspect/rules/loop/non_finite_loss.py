from modinspect.facts.losses import BareDistance, NonFiniteLoss
from modinspect.rules.rule import Facts, Fault, Faults, rule

_IN_RANGE = (
    "Keep the operand in range: clamp it, add a small epsilon, or skip a batch with no labels."
)
_WORDS = {
    "function": ("It first shows in the result of {function}{call}.", _IN_RANGE),
    "backward": ("It first shows in the gradient of {function}{call}.", _IN_RANGE),
    "input": ("It is already in the inputs that this line gives the model.", "Clean the data."),
    "weight": ("A weight had it before this step.", "Lower the rate, or check what was loaded."),
    "model": (
        "It first shows in the output of the model that this line calls.",
        "Look for an overflow, as in float16, or for a row that is wholly masked.",
    ),
    None: ("", "Find it with torch.autograd.set_detect_anomaly(True), or train in bfloat16."),
}


@rule("error")
def non_finite_loss(
    facts: Facts, found: NonFiniteLoss | None, distances: tuple[BareDistance, ...]
) -> Faults:
    """A loss or a gradient that is NaN or infinite in a step that is applied, or in every step.

    One such step ruins the weights. The finding names the step, and the function in which the value
    first shows, such as `sqrt` at zero or a mean over no labels. A distance between two learned
    vectors that takes a bare `sqrt` is a warning even before a pair coincides.

    Clamp the operand, add a small epsilon, or leave out the batch.

    A GradScaler's skipped steps are fine, as are gradients that the script drops or mends. A large
    gradient is only sampled.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            points = model(torch.randn(8, 4))
            squares = (points[:, None] - points).square().sum(-1)
      -     squares.sqrt().mean().backward()
      +     (squares + 1e-8).sqrt().mean().backward()
            optimizer.step()
    """
    if found is None:
        for each in distances:
            yield Fault(
                message=f"This line takes the sqrt of {each.pairs:,} squared distances between "
                "learned vectors, with no epsilon. The first pair that coincides, as a sample does "
                "with itself, makes every gradient NaN.",
                fix="Add a small epsilon inside the sqrt, or use F.pairwise_distance.",
                place=each.place,
                severity="note" if each.has_dropout else "warning",
            )
        return
    when = f"in step {found.step}" if found.applied else "in every step"
    call = f", in {facts.call_name(found.fqn)}" if found.model else ""
    origin, fix = _WORDS[found.origin]
    origin = origin.format(function=found.function.strip("_"), call=call)
    yield Fault(
        subjects=(found.fqn,) if found.model else (),
        message=f"The {found.of} is {found.value} {when}. {origin}".strip(),
        fix=fix,
        place=found.place,
        model=found.model,
        explains_all=True,
    )
