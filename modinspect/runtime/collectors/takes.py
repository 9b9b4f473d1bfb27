"""Setting a watch up for one of two runs that are compared."""

import random
from collections.abc import Callable

import numpy as np
import torch

from modinspect.facts.records import Take
from modinspect.runtime.collectors.records import Records
from modinspect.runtime.collectors.restarts import Restarts
from modinspect.runtime.private.compiler import drawing_as_eager_does
from modinspect.runtime.watching.rehearsal.to_checkpoint import ToCheckpoint
from modinspect.runtime.watching.watcher import Watcher
from modinspect.settings.length import STEPS


def prepare(take: Take, on_saved: Callable[[], list[str]], watcher: Watcher) -> None:
    """Call before it starts. `on_saved` notes the files as they are, and returns their paths."""
    records, undo, patches = watcher.bus.add(Records), watcher.bus.undo, watcher.loop.patches
    for name, value in take.variables.items():
        patches.set_variable(name, value)
    if take.seed is not None:
        records.seed = take.seed
        random.seed(take.seed)
        np.random.seed(take.seed)
        torch.manual_seed(take.seed)  # it starts no accelerator, which the script may yet choose
    if take.role == "straight":
        records.begin(in_full=False)
        watcher.bus.add(Restarts).on_saved = on_saved
        watcher.direction = ToCheckpoint
    elif take.role == "resumed":
        records.most = STEPS
    else:
        watcher.lets_compile = True
        records.see_compiled_calls()
        patches.on_import("torch._inductor", lambda _: undo.enter_context(drawing_as_eager_does()))
