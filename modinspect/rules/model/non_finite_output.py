from modinspect.facts.behaviour import NonFinite
from modinspect.report.findings import Severity
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("error", yields_to=("non-finite-weight", "non-finite-loss"))
def non_finite_output(facts: Facts, found: NonFinite | None) -> Faults:
    """A NaN or an infinity that reaches the output or a gradient.

    One step with it ruins every weight. The finding names the call and operator where it began,
    such as `log(0)` or a softmax over a wholly masked row.

    Clamp the operand, or add a small epsilon before the operator.

    A `-inf` mask, or any value that does no harm, is fine. Guessed inputs may be out of range, so
    on those it is a note, unless they are all token ids and a logarithm or root meets a negative
    number. A float16 overflow on them is a warning. In a loop, see also `non-finite-loss`.

    Example:

        class Net(nn.Linear):
            def forward(self, x):
                scores = super().forward(x)
      -         return scores if self.training else (scores / 1e-4).softmax(-1).log()
      +         return scores if self.training else (scores / 1e-4).log_softmax(-1)

        model, x = Net(8, 8), torch.randn(4, 8)
    """
    seen = facts.seen
    if found is None:
        return
    fix = "Keep the operand in range: clamp it, or add a small epsilon."
    if found.operator:
        phase = "the backward pass of " if found.backward else ""
        origin = f"{found.operator}, in {phase}{facts.call_name(found.fqn)}"
    else:
        origin, fix = found.tensor or "the inputs", "Find what wrote it there."
    doubted: Severity = "note"
    if found.overflow:
        origin += ", whose result is above 65,504, the most that float16 holds"
        fix, doubted = "Use bfloat16, or run that call in float32.", "warning"
    reached = f"the gradient of {found.gradient}" if found.gradient else "the output"
    mode = f" in {found.mode} mode" if found.mode else ""
    message = f"{found.value.replace('i', 'I', 1)} reaches {reached}{mode}. It began in {origin}."
    if seen.synthetic and not found.any_input:
        fix += " The inputs were random numbers: if the model expects a range, use --input-file."
    yield Fault(
        subjects=(found.tensor or found.fqn,),
        message=message,
        fix=fix,
        owner=found.fqn,
        severity=doubted if seen.guessed and not found.any_input else None,
    )
