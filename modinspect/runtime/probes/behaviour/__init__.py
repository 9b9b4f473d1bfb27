"""The probes that look at a model's values, by the question that each answers."""

from modinspect.runtime.probes.runs import Probe

PROBES: dict[str, Probe] = {}
