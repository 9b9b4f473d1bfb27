from modinspect.facts.data import Tokens
from modinspect.rules.rule import Fault, Faults, rule

_ONCE = (
    "Shift once, so that position t is scored against token t + 1. A transformers model shifts "
    "`labels` itself, so give it the ids as they are."
)


@rule("warning")
def label_shift(tokens: tuple[Tokens, ...]) -> Faults:
    """A causal model whose target is not the next token.

    With no shift it learns to copy its input, and the loss falls to zero. With two, as when shifted
    labels go to a model that shifts them itself, it learns to skip a token.

    Shift exactly once.

    Extra heads that predict further ahead are fine, and so are masked language models.

    Example:

        embed, rnn, head = nn.Embedding(50, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 50)
        model = nn.ModuleList([embed, rnn, head])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for ids in torch.randint(50, (4, 8, 12)):
            logits = head(rnn(embed(ids))[0])
            optimizer.zero_grad()
      -     F.cross_entropy(logits.mT, ids).backward()
      +     F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).backward()
            optimizer.step()
    """
    matched = [each for each in tokens if each.offsets]
    offsets = {offset for each in matched for offset in each.offsets}
    if len(offsets) != 1 or offsets == {1} or 2 * len(matched) < len(tokens):
        return
    [offset], first = offsets, matched[0]
    if offset < 2 and not first.is_causal:
        return
    what = {
        0: "the input at that same position, so the model learns to copy it",
        2: "the token after next, so the labels were shifted twice",
    }.get(offset, f"the input at t {'+' if offset > 0 else '-'} {abs(offset)}")
    yield Fault(
        message=f"In {sum(each.counted for each in matched):,} targets, that of position t is "
        f"{what}.",
        fix=_ONCE,
        place=first.place,
    )
