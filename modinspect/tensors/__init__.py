"""Counting tensors and reading their values, without torch."""
