from modinspect.facts.loads import Overwrite
from modinspect.rules.rule import Fault, Faults, rule
from modinspect.text import at_place


@rule("warning", reads=("values",))
def load_overwritten(overwrites: tuple[Overwrite, ...]) -> Faults:
    """Loaded weights are initialised again before any forward reads them.

    `self.apply(init)` reaches every layer, so a pretrained backbone trains from scratch. So
    does a model that is built again after the load.

    Initialise only the new layers, or load after initialising.

    A head or a few last layers that are reset are fine.

    Example:

        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
        model[0].load_state_dict(nn.Linear(8, 8).state_dict())
      - for layer in model:
      + for layer in model[1:]:
            nn.init.xavier_uniform_(layer.weight)
        model(torch.randn(4, 8)).sum().backward()
        # modinspect run example.py
    """
    for each in overwrites:
        count, total = len(each.overwritten), len(each.loaded)
        is_tail = each.overwritten == each.loaded[-count:]
        if each.is_rebuilt:
            yield Fault(
                subjects=each.overwritten,
                message=f"The model that is loaded here is dropped before any forward. A new one "
                f"trains, with all {total:,} weight matrices at their first values.",
                fix="Load after the last line that builds the model.",
                place=each.place,
                model=each.model,
            )
        elif 2 * count > total or (each.is_blanket and count > 1 and not is_tail):
            is_sure = each.is_blanket or not is_tail or 4 * count > 3 * total
            yield Fault(
                subjects=each.overwritten,
                message=f"This initialises {count:,} of the {total:,} weight matrices that were "
                f"loaded{at_place(each.loaded_at)}, before any forward has read them.",
                fix="Initialise only the new layers, or load after initialising.",
                place=each.place,
                model=each.model,
                severity=None if is_sure else "note",
            )
