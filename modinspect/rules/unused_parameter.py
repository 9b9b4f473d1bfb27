from collections.abc import Iterator

from modinspect.names import parent
from modinspect.rules.facts import Facts
from modinspect.rules.grouping import by_subtree, caller_of
from modinspect.rules.rule import Fault, rule
from modinspect.rules.sometimes_unused import passed_over
from modinspect.text import some


@rule("error", needs="gradients")
def unused_parameter(facts: Facts) -> Iterator[Fault]:
    """A trainable parameter that forward never reads.

    The parameter never trains, yet it is saved and counted, and DistributedDataParallel stops on
    the second step because no gradient came for it. Usually a layer was built and its call was
    forgotten, or another layer is called twice in its place.

    Call the layer, delete it, or freeze it with `requires_grad_(False)`.

    A weight counts as read however it gets into an operator: through `F.linear`, a direct
    `.forward()`, or attention's `out_proj`, which is never called. The model runs in train mode,
    so a head that only training uses is fine. If the inputs were guessed, the finding is a note
    where forward has optional tensor arguments or switches that the guess left out, or the layer's
    caller branches on a tensor's values. So it is in a graph that was traced or exported in eval
    mode.

    Wrong:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

            def forward(self, x):
                return self.head(x)

    Right:

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

            def forward(self, x):
                return self.head(self.body(x))
    """
    seen, routed = facts.seen, passed_over(facts)
    unread = [name for name in seen.gradients.unread if name not in routed]
    subtrees = by_subtree(facts, unread)
    if unread and seen.left_out:
        yield Fault(
            subjects=tuple(unread),
            message=f"With the guessed inputs, nothing reads {some([top for top, _ in subtrees])}. "
            f"That may need an argument that the guess left out: {some(seen.left_out)}.",
            fix="Give real inputs to be sure.",
            owner=parent(subtrees[0][0]),
            severity="note",
        )
        return
    where = "this saved graph" if seen.fixed_mode else "a training step"
    called = {call.fqn for call in facts.report.calls}
    for top, names in subtrees:
        doubt = ""
        if seen.saved_in_eval:
            doubt = " The graph was saved in eval mode: training may use it."
        elif seen.guessed and caller_of(top, called) in seen.gradients.branching:
            doubt = (
                " Its caller branches on values, and the inputs were guessed: others may use it."
            )
        yield Fault(
            subjects=tuple(names),
            message=f"Nothing in {where} reads {top}, so it gets no gradient and never trains."
            + doubt,
            fix="Use it in forward, delete it, or freeze it with requires_grad_(False).",
            owner=parent(top),
            severity="note" if doubt else None,
        )
