"""The probes that look at a model's values, by the question that each answers.

Most only watch lint's first steps. The leaks run the model twice more, without gradients, and a
zero gradient is followed up only once one has been seen.
"""

from modinspect.runtime.probes.behaviour import (
    frozen_norms,
    future,
    losses,
    padding,
    rounding,
    scale,
    unfilled,
    zero_gradients,
)
from modinspect.runtime.probes.behaviour.forgiving import skipped_on_error
from modinspect.runtime.probes.runs import Probe

_PROBES = {
    "loss_inputs": Probe(losses.loss_inputs, ("train",), losses.watching),
    "broadcasts": Probe(losses.broadcasts, ("train",), losses.watching),
    "zero_gradients": Probe(zero_gradients.answer, ("train",), zero_gradients.watching),
    "future": Probe(future.answer, ("train", "eval"), losses.watching),
    "padding": Probe(padding.answer, ("eval",)),
    "unfilled": Probe(unfilled.answer, ("train", "eval"), unfilled.watching),
    "rounded": Probe(rounding.answer, ("eval",), rounding.watching),
    "moving_norms": Probe(frozen_norms.answer, ("train",), frozen_norms.watching),
    "scale": Probe(scale.answer, ("train",), scale.watching),
}
PROBES = {
    question: probe._replace(answer=skipped_on_error(probe.answer))
    for question, probe in _PROBES.items()
}
