from modinspect.facts.updates import Moves
from modinspect.rules.rule import Fault, Faults, rule


@rule("warning", reads=("values",))
def weights_replaced(moves: Moves) -> Faults:
    """Older weights are put into the model to save or validate them, and training goes on there.

    It happens when averaged weights are swapped in and never swapped back. Each save then undoes
    part of the training.

    Keep a copy of the live weights and put it back afterwards, or use a second model.

    Clamping, renormalising, Lookahead, a target network and federated averaging are fine. So is
    going back to the best weights after a validation.

    Example:

        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        average = torch.optim.swa_utils.AveragedModel(model)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            average.update_parameters(model)
            if step == 2:
                with torch.no_grad():
      -             model.load_state_dict(average.module.state_dict())
      -             model(torch.randn(8, 4))
      +             average(torch.randn(8, 4))
    """
    jumps = [jump for jump in moves.jumps if jump.share > 0.5]
    # What also happens in the midst of training is part of the method.
    if moves.has_clients or not all(jump.then for jump in jumps):
        return
    # Back to the very first weights is how a new fold or trial begins.
    back = [j for j in jumps if j.cosine < -0.3 and j.undone > 1e-3 and abs(j.undone - 1) > 1e-4]
    for jump in back[:1]:
        yield Fault(
            message=f"After step {jump.after_step}, this line writes other weights into the model. "
            f"They are {jump.then} and never put back, which undoes {min(jump.undone, 1):.0%} of "
            "the training so far.",
            fix="Copy the live weights first and restore them afterwards, or load the others into "
            "a second model.",
            place=jump.place,
        )
