from modinspect.facts.training import Training
from modinspect.names import grouped
from modinspect.rules.loop.not_in_optimizer import misdirected, names_of
from modinspect.rules.rule import NEEDS_A_LOOP, CannotCheck, Fault, Faults, NotAsked, rule


@rule("error", reads=("gradients",))
def stale_gradient(training: Training) -> Faults:
    """A gradient that one step used is added to, and used again.

    `backward()` adds to `.grad`. Without `zero_grad()`, each step follows the sum of all gradients
    so far, so the steps grow and point the wrong way. It also happens when only one of two
    optimizers is cleared.

    Call `optimizer.zero_grad()` once for every step, just before that step's first `backward()`.

    Accumulating several backward passes before a step is fine. So is clearing after forward, as
    Lightning does, and `set_to_none=False`.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
      +     optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    if not training.watched:
        raise NotAsked(NEEDS_A_LOOP)
    training.require_updates()
    # Where the wrong optimizer steps, its gradients go stale as well. That is one fault.
    idle = (each for each in training.optimizers if each.awaited and not each.has_step_line)
    told = {weight.reached_at for each in idle for weight in each.weights if weight.nonzero}
    wrong = {weight for each in misdirected(training) for weight in each.weights}
    stale = [w for w in training.weights if w.stale and w.stale_at not in told and w not in wrong]
    if not stale and training.steps < 2 + (not training.stepping):
        raise CannotCheck("too few steps were seen")
    for weights in grouped(stale, lambda weight: weight.stale_at):
        model, names = names_of(weights)
        yield Fault(
            subjects=names,
            message="The gradients are not cleared after a step. This backward pass adds to the "
            "old ones, so each step applies the earlier gradients again.",
            fix="Call their optimizer's zero_grad() just before this line: after step() is too "
            "early if another pass reaches them, as a generator's does. To accumulate, step only "
            "as often as you clear.",
            place=weights[0].stale_at,
            model=model,
        )
