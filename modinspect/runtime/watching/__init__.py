"""The driver of `run` and `watch`: a user's own training loop, which it does not change.

`watcher` and `wrapped` have the hooks. `loop` keeps track of the models, parameters, optimizers and
steps, and sends the `events` to the collectors. `results` gathers their facts.
"""
