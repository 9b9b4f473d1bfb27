from modinspect.facts.data import Likeness, Round, pooled, varies
from modinspect.rules.rule import Fault, Faults, rule

_TRIALS, _NEARER = 24, 0.85  # by chance it is half
_SAMPLES = 32


@rule("warning", yields_to=("validation-leak", "repeated-batch"))
def unshuffled(rounds: tuple[Round, ...]) -> Faults:
    """Training in stored order, where neighbouring samples are alike.

    If the data is stored by class, source or time, each step pulls the weights towards one part of
    it, and BatchNorm learns that part's statistics.

    Pass `shuffle=True`, or permute the indices in each epoch.

    Data that is stored in random order is fine, and so is a model that carries its state from one
    batch to the next.

    Example:

        y = torch.arange(4).repeat_interleave(64)
        data = torch.utils.data.TensorDataset(torch.randn(256, 4) + y[:, None], y)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      - for x, y in torch.utils.data.DataLoader(data, 16):
      + for x, y in torch.utils.data.DataLoader(data, 16, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    """
    training = [each for each in rounds if each.role == "training" and not each.is_peek]
    if any(each.carries_state for each in training):
        return
    faults = {}
    for each in training:
        loader = each.loader
        is_long = loader and loader.order == "sequential" and (loader.length or 0) >= 4
        is_in_order = is_long if loader else varies(each.calls)
        if is_in_order and (evidence := _alike(each) or (loader and _one_class(each))):
            place = loader.place if loader else each.place
            faults[place] = Fault(
                message=f"Training takes the samples in stored order, and {evidence}.",
                fix="Give this DataLoader shuffle=True, or a sampler that shuffles."
                if loader
                else "Permute the samples in each epoch, as with torch.randperm.",
                place=place,
            )
    yield from faults.values()


def _alike(of: Round) -> str | None:
    heads = [label.values.head for call in of.calls[:1] for label in call.labels]

    def flows(field: Likeness) -> bool:
        """A whole number that is no label may be an id, or a length that is sorted on purpose."""
        head = field.head
        return head is None or any(each[: len(head)] == head[: len(each)] for each in heads)

    for field in filter(flows, of.loader.likeness if of.loader else of.likeness):
        trials = field.nearer + field.farther
        if trials >= _TRIALS and field.nearer >= _NEARER * trials:
            return (
                f"in {field.nearer} of {trials} trials a sample was more like one of its own batch "
                "than a distant one"
            )
    return None


def _one_class(of: Round) -> str | None:
    """For a data set that stores nothing to read. Of two classes, one may simply be rare."""
    labels = [call.labels[0] for call in of.calls if call.trains and call.labels]
    classes = [label.values for label in labels if (label.classes or 0) > 2]
    whole = pooled(each for each in classes if len(each.shape) == 1)
    is_known = of.loader and any(field.head for field in of.loader.likeness)
    if whole and whole.counted >= _SAMPLES and whole.min == whole.max and not is_known:
        return f"the first {whole.counted:,} are all of class {whole.min:.0f}"
    return None
