from modinspect.facts.behaviour import FutureLeak
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("warning", yields_to=("batch-mixing",))
def future_leak(facts: Facts, leak: FutureLeak | None) -> Faults:
    """In a causal model, a later position changes an earlier output.

    The model can read the token that it is to predict, so its loss falls quickly and it generates
    poorly. The usual causes are a causal mask that is missing or off by one, a convolution that is
    padded on both sides, and a norm or a mean over the positions. The finding names the first call
    that leaks.

    Pass `is_causal=True` or a lower triangular mask, and pad convolutions on the left only.

    A model is causal if `--causal` says so, if its library's class does, or if its labels are its
    inputs shifted by one. The last quarter of each sample is changed, so a prefix that attends both
    ways is fine. Routing with a capacity, where tokens compete for an expert, is a note.

    Example:

        class Net(nn.Embedding):
            def forward(self, ids):
                h = super().forward(ids)
      -         logits = F.scaled_dot_product_attention(h, h, h) @ self.weight.T
      +         logits = F.scaled_dot_product_attention(h, h, h, is_causal=True) @ self.weight.T
                return F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]), logits

        model, x = Net(20, 4), torch.randint(20, (2, 8))
    """
    if leak is None:
        return
    message = (
        "Changing later positions changes the output at earlier ones. "
        f"They first leak in {facts.call_name(leak.fqn)}."
    )
    if leak.routed:
        message += " It routes tokens, which may compete for an expert's capacity."
    yield Fault(
        subjects=(leak.fqn,),
        message=message,
        fix="Check the causal mask and its diagonal, the padding of convolutions, and norms or "
        "means over the positions.",
        owner=leak.fqn,
        severity="note" if leak.routed else None,
    )
