"""Runs a model to answer the questions that lint's rules ask. It judges nothing."""

from modinspect.runtime.probes.examination import examine

__all__ = ["examine"]
