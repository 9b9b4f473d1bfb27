"""Watching a user's own training loop, without changing it.

`watcher` gets the events: module calls, torch functions, backward passes and optimizer steps. The
files beside it each keep one kind of record, and `results` turns those into what the rules judge.
"""
