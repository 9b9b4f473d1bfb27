from modinspect.facts.schedules import IdleSchedule
from modinspect.rules.rule import Fault, Faults, Unchecked, rule
from modinspect.text import figure, plural


@rule("warning")
def idle_schedule(found: tuple[IdleSchedule, ...]) -> Faults:
    """A scheduler that never moves the rate.

    Nothing steps it, or only a line after the loop does. Or it holds an optimizer that has since
    been replaced, or is built anew in each epoch. The whole run then keeps its first rate.

    Build it once, on the optimizer that steps, and call its `step()` inside the loop.

    One that is stepped under a condition, such as by time or at a plateau, is listed as skipped.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=4)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
      +     scheduler.step()
    """
    for each in found:
        place = each.place
        if each.has_old_optimizer:
            cause = "holds another optimizer than the one that steps these weights"
            fix = "Build the scheduler after the last line that makes the optimizer."
        elif each.is_rebuilt:
            cause, fix = "is built anew in each epoch", "Build it once, before the loop."
        elif each.may_step_later:
            yield Unchecked(f"{each.type} had not yet been stepped when the script was stopped")
            continue
        elif each.stepped_after_loop_at:
            cause, fix = "is stepped only outside the loop", "Move this line into the loop."
            place = each.stepped_after_loop_at
        elif each.is_lightnings:
            cause = "is never stepped"
            fix = "Return it from configure_optimizers. With manual optimization, step it as well."
        else:
            cause = "is never stepped"
            fix = "Call its step() after the optimizer's, or after each epoch if it counts epochs."
        yield Fault(
            message=f"{each.type} {cause}, so the rate stays at {figure(each.rate)}, as it has "
            f"for {plural(each.steps, 'step')}.",
            fix=fix,
            place=place,
        )
