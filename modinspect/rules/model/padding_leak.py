from modinspect.facts.behaviour import PaddingLeak
from modinspect.rules.rule import Facts, Fault, Faults, rule


@rule("warning", yields_to=("batch-mixing",))
def padding_leak(facts: Facts, leak: PaddingLeak | None) -> Faults:
    """What lies under a padding mask changes an output that is kept.

    A sample's result then depends on the rest of its batch. The usual causes are pooling over all
    positions, and a mask that is dropped, inverted, or laid over the queries. The finding names the
    first call that leaks.

    Mask the keys, check which value means padding to each layer, and pool over the kept positions.

    The mask is known by a name such as `attention_mask` or `mask`. If it pads nothing, the end of
    one sample is padded. It is a note for a library's own model, and for one with convolutions,
    which reach over the edge.

    Example:

        class Net(nn.Linear):
            def forward(self, x, attention_mask):
      -         return super().forward(x).mean(1)
      +         kept = attention_mask[:, :, None]
      +         return (super().forward(x) * kept).sum(1) / kept.sum(1)

        model, x = Net(8, 2), (torch.randn(2, 3, 8), torch.tensor([[1, 1, 1], [1, 1, 0]]))
    """
    if leak is None:
        return
    message = f"{leak.mask} changes nothing. " if leak.mask_ignored else ""
    message += (
        f"What lies under {leak.mask} changes the outputs that are kept, "
        f"first in {facts.call_name(leak.fqn)}."
    )
    if leak.over_edge:
        message += " A convolution or a pooling window may reach over the edge."
    if not leak.sure:
        message += " That is sound only if the mask is not for padding."
    can_be_mended = bool(facts.seen.own_code)
    yield Fault(
        subjects=(leak.fqn,),
        message=message,
        fix="Pass the mask on, lay it over the keys, check which value means padding, and pool "
        "over the kept positions only.",
        owner=leak.fqn,
        severity=None if can_be_mended and leak.sure and not leak.over_edge else "note",
    )
