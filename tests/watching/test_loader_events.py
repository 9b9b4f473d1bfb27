"""What collectors are told of loaders, epochs and checkpoints."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from modinspect.runtime.watching.rehearsal import events
from modinspect.runtime.watching.watcher import Watcher

KINDS = (events.BatchDrawn, events.EpochBegan, events.PassEnded, events.CheckpointSaved)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_watch_tells_them_and_leaves_torch_as_it_was(workers, tmp_path):
    numbers = TensorDataset(torch.arange(12.0)[:, None])
    train = DataLoader(numbers, 4, True, num_workers=workers, persistent_workers=workers > 0)
    model, before = nn.Linear(1, 2), dict(vars(DataLoader))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    watcher, told = Watcher(100, lambda: None, ()), {kind: [] for kind in KINDS}
    for kind in KINDS:
        watcher.bus.subscribe(kind, told[kind].append)
    watcher.start()
    try:
        next(iter(train))
        for _ in range(2):
            for (x,) in train:
                model(x).sum().backward()
                optimizer.step()
            for (x,) in DataLoader(numbers, 6):
                model(x)
        torch.save({"scores": torch.zeros(7)}, tmp_path / "scores.pt")
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    finally:
        watcher.end()()
        if workers:
            train._iterator._shutdown_workers()
    assert (watcher.fault, watcher.recorder.fault) == (None, None)
    batches, epochs, ended, saved = told.values()
    assert len(batches) == 11
    assert all(each.indices == tuple(each.batch[0].flatten().tolist()) for each in batches)
    assert [each.number for each in epochs] == [1, 2]
    assert [(e.of.role, e.of.epoch, e.of.length, e.of.was_cut) for e in ended] == [
        ("other", 0, 3, False),
        ("training", 1, 3, False),
        ("validation", 1, 2, False),
        ("training", 2, 3, False),
        ("validation", 2, 2, False),
    ]
    assert [e.of.built_at and e.of.built_at[1] for e in ended[1:3]] == [None, ended[2].of.place[1]]
    assert [each.path for each in saved] == [str(tmp_path / "model.safetensors")]
    assert dict(vars(DataLoader)) == before
