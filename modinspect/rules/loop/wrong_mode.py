from modinspect.facts.modes import Modes
from modinspect.facts.training import Training
from modinspect.names import grouped, join
from modinspect.rules.rule import Fault, Faults, Remark, rule


@rule("warning", yields_to=("validation-leak",))
def wrong_mode(modes: Modes, training: Training) -> Faults:
    """Dropout or BatchNorm in eval mode for training, or in train mode to validate or infer.

    `from_pretrained` and validation leave a model in eval mode, where it trains without dropout and
    with stale statistics. In train mode, validation is noisy, and BatchNorm learns from its data.

    Call `model.train()` at the start of each epoch, and `model.eval()` before validation or
    inference. Validation without `torch.no_grad()` is a note.

    A frozen backbone or BatchNorm alone in eval mode is fine, as are dropout alone in train mode
    and a teacher. Validation is a call whose output meets a target and leads to no backward pass.

    Example:

        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2)).eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      + model.train()
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    networks = {network.title: network for network in training.networks}
    for first, *others in grouped(modes.in_eval, lambda each: each.model):
        yield Fault(
            subjects=tuple(
                dict.fromkeys(name for each in (first, *others) for name in each.layers)
            ),
            message=f"{join(networks[first.model].type, first.fqn)} is being trained in eval mode, "
            "in which dropout is off and BatchNorm keeps its old statistics.",
            fix="Call train() before this line: after each validation, and after "
            "from_pretrained(). If this is validation, remove its backward() and step() instead.",
            place=first.place,
            model=first.model,
        )
    if training.tried and not training.networks[0].has_backward:
        return  # these calls were meant to train, and another rule says why they do not
    # With gradients on, one call may be a look at the first loss, or await its backward.
    scored = [site for site in modes.sites if not site.trains and site.scored > site.with_grad]
    active = [site for site in modes.sites if site.layers and not site.only_dropout]
    if not (training.tried or training.optimizers or training.cut_short):
        # A call with gradients whose output goes unread only tries the shapes.
        inferring = (s for s in active if s.predicts or s.scored or not s.with_grad)
        for site, *_ in grouped(inferring, lambda site: site.model):
            yield Fault(
                subjects=site.layers,
                message="This script only infers, but the model runs in train mode, in which "
                "dropout is on and BatchNorm uses each batch's own statistics.",
                fix="Call eval() before this line.",
                place=site.place,
                model=site.model,
            )
        return
    for site in [site for site in scored if site.graphs > 1 and site.after_training][:1]:
        yield Fault(
            message="This looks like validation, but it builds a graph that no backward pass uses, "
            "which takes a training step's memory.",
            fix="Run it under torch.no_grad().",
            place=site.place,
            model=site.model,
            severity="note",
        )
    wrong = (
        s for s in scored if s in active and (networks[s.model].has_backward or not s.with_grad)
    )
    for site, *_ in grouped(wrong, lambda site: site.model):
        yield Fault(
            subjects=site.layers,
            message="This looks like validation, but the model runs in train mode, in which "
            "dropout is on and BatchNorm learns from the validation data.",
            fix="Call eval() before this line, and train() after the validation.",
            place=site.place,
            model=site.model,
        )
    # An averaged copy may be validated in the model's place.
    trained = {network.type for network in training.networks if network.has_backward}
    later = (site for site in modes.sites if site.after_training and not site.trains)
    validated = any(networks[s.model].type in trained or s.scored for s in later if not s.with_grad)
    if trained and modes.matter and not validated:
        yield Remark(
            "No validation followed these steps, so a missing eval() or train() around it could "
            "not be seen."
        )
