from modinspect.facts.updates import Clip
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import figure

_ONLY_MEASURES = 1e6
_BETWEEN = "Move it between backward() and step()."


@rule("error", reads=("gradients",))
def misplaced_clip(clips: tuple[Clip, ...]) -> Faults:
    """Gradients are clipped before `unscale_`, before backward, or after the step.

    Under a GradScaler they are still thousands of times too large, so the clip shrinks every update
    to next to nothing. Before backward, after the step, or on a generator of parameters that is
    used up, it clips nothing that a step takes, which is a warning.

    The order is `backward()`, `scaler.unscale_(optimizer)`, the clip, and the step.

    Clipping in a hook is fine. So are a limit of `inf`, which only measures the norm, and a limit
    that is multiplied by the scale.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
      +     scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    """
    for clip in clips:
        if clip.scale and clip.scale > 1 and clip.limit < clip.scale / 100:
            yield Fault(
                message=f"This line clips gradients that are still multiplied by the GradScaler's "
                f"{clip.scale:,.0f}, so the true limit is {figure(clip.limit / clip.scale)} and "
                f"not {figure(clip.limit)}.",
                fix="Call scaler.unscale_(optimizer) before it. Under Accelerate, use "
                "accelerator.clip_grad_norm_.",
                place=clip.place,
            )
        elif clip.applied or clip.others_applied or clip.found == {"fresh"}:
            continue
        elif clip.limit < _ONLY_MEASURES and clip.steps > 1:
            yield _without_effect(clip)


def _without_effect(clip: Clip) -> Fault:
    if clip.found == {"empty"}:
        what = "is given no parameters, as from a generator that is used up"
        fix = "Call model.parameters() anew on this line."
    elif clip.found == {"used"}:
        what, fix = "clips gradients that a step has already used", _BETWEEN
    else:
        what, fix = "clips before backward() has made the step's gradients", _BETWEEN
    return Fault(
        message=f"This line {what}, so none of {clip.steps} steps kept to {figure(clip.limit)}.",
        fix=fix,
        place=clip.place,
        severity="warning",
    )
