"""Watching a model run, without changing what it does."""
