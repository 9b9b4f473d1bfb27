from modinspect.facts.data import Tokens
from modinspect.names import grouped
from modinspect.rules.rule import Fault, Faults, rule

_PADDING = 0.05  # of the targets that count


@rule("warning")
def label_mask(tokens: tuple[Tokens, ...]) -> Faults:
    """Padding that counts in the loss, an end token that never does, or no label that counts.

    Padding is easy to predict, so it makes the loss look good and thins the gradient. If the end
    token is also the padding, masking by id hides it, and the model never learns to stop.
    Truncation can cut off all that follows a masked prompt.

    Mask by position: set the labels to -100 where the attention mask is 0.

    Masked prompts and packed sequences are fine. Padded rows that have no end token are a note.

    Example:

        model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for ids in torch.randint(1, 50, (4, 8, 12)).tril(4):
            logits, targets = model(ids[:, :-1]).mT, ids[:, 1:]
            optimizer.zero_grad()
      -     F.cross_entropy(logits, targets).backward()
      +     F.cross_entropy(logits, targets, ignore_index=0).backward()
            optimizer.step()
    """
    if len(tokens) > 1 and not any(each.counted for each in tokens):
        yield Fault(
            message=f"Every label is ignored in all {len(tokens)} batches seen, so this loss "
            "teaches nothing.",
            fix="Check the mask and ignore_index, and that truncation leaves the answer in.",
            place=tokens[0].place,
        )
        return
    for batches in grouped(tokens, lambda each: each.place):
        causal = [each for each in batches if each.offsets == {1}]
        if fault := _padding(batches) or _no_end(causal) or _empty_rows(batches):
            yield fault


def _padding(batches: list[Tokens]) -> Fault | None:
    padded = [each for each in batches if each.pads_counted and each.is_masked_here]
    pads, counted = sum(e.pads_counted for e in padded), sum(e.counted for e in batches)
    if len(padded) < 2 or len({each.pad for each in padded}) > 1 or pads < _PADDING * counted:
        return None
    return Fault(
        message=f"{pads:,} of the {counted:,} targets that count in this loss stand where the "
        f"input is padding (id {padded[0].pad}).",
        fix="Set the labels to -100 where the input is padding, or pass the padding's label as "
        "ignore_index if no real label has it.",
        place=padded[0].place,
    )


def _no_end(batches: list[Tokens]) -> Fault | None:
    ended = [each for each in batches if each.end_evidence]
    if len(ended) < 2 or any(each.ends_counted for each in batches):
        return None
    end, evidence = ended[0].end, {each.end_evidence for each in ended}
    # At a fixed width, the longest row may always be one short of it.
    is_last = evidence == {"every row"} and len(ended) == len(batches) > 2
    targets = f"none of the {sum(each.counted for each in batches):,} targets that count"
    if "attended" in evidence or (is_last and len({each.width for each in ended}) > 1):
        return Fault(
            message=f"Token {end} ends the rows, but is {targets}, so the model never learns to "
            "stop.",
            fix="Mask the padding by position and not by id, or pad with a token of its own.",
            place=ended[0].place,
        )
    if (is_last or evidence == {"declared"}) and not any(each.has_other_end for each in ended):
        return Fault(
            message=f"The rows are padded, but an end token is {targets}, so the model does not "
            "learn to stop.",
            fix="If it should, end each text with the end token, and mask the padding by position.",
            place=ended[0].place,
            severity="note",
        )
    return None


def _empty_rows(batches: list[Tokens]) -> Fault | None:
    rows, empty = sum(each.rows for each in batches), sum(each.empty_rows for each in batches)
    if rows < 8 or 2 * empty < rows or not any(each.offsets == {1} for each in batches):
        return None
    return Fault(
        message=f"No label counts in {empty:,} of the {rows:,} rows seen.",
        fix="Check that truncation leaves the answer in, and that the mask finds where it starts.",
        place=batches[0].place,
    )
