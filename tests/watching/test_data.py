"""The report's `data`, against numbers that torch gives for the same tensors."""

import json
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import modinspect


def watched(model, batches, loss, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with modinspect.watch(steps=steps) as seen:
        for batch in batches:
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
    return seen.report.data


def test_each_loader_has_its_role_length_and_order(run):
    result = run("""
        from torch.utils.data import DataLoader, TensorDataset
        def made(count):
            return TensorDataset(torch.randint(256, (count, 8)), torch.randint(4, (count,)))
        train, held_out = DataLoader(made(800), 8, shuffle=True), DataLoader(made(40), 10)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        next(iter(train))
        for epoch in range(9):
            model.train()
            for x, y in train:
                optimizer.zero_grad()
                F.cross_entropy(model(x / 255), y).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                print([(model(x / 255).argmax(1) == y).sum() for x, y in held_out])
    """)
    data = json.loads(result.out)["data"]
    assert [(d["role"], d["length"], d["samples"], d["order"]) for d in data] == [
        ("training", 100, 800, "shuffled"),
        ("validation", 4, 40, "sequential"),
    ]
    for source, rows in zip(data, (8, 10), strict=True):
        [given], [label] = source["inputs"], source["labels"]
        assert (given["shape"], given["dtype"]) == ([rows, 8], "float32")
        assert 0 <= given["min"] < 0.1 and 0.9 < given["max"] <= 1
        assert (label["shape"], label["dtype"], label["max"]) == ([rows], "int64", 3)


def test_without_a_loader_the_numbers_leave_out_nan_and_ignored_labels():
    torch.manual_seed(0)
    x, y, model = torch.randn(4, 16, 8) * 3 + 1, torch.randint(1, 4, (4, 16)), nn.Linear(8, 4)
    x[0, 0, 0], y[:, :4] = torch.nan, 0

    class Patched(nn.Sequential):
        def forward(self, features):
            return self[0](features.nan_to_num())

    model = Patched(model)
    [source] = watched(
        model,
        zip(x, y, strict=True),
        lambda x, y: F.cross_entropy(model(features=x), y, ignore_index=0),
    )
    [given], [label], real = source.inputs, source.labels, x.flatten()[1:]
    assert (source.role, source.length, source.order) == ("training", None, None)
    assert (given.name, given.shape) == ("features", (16, 8))
    expected = real.min(), real.max(), real.mean(), real.std(correction=0)
    assert (given.min, given.max, given.mean, given.std) == pytest.approx(
        tuple(map(float, expected)), rel=1e-5
    )
    assert (label.min, label.max, label.counted) == (1, 3, 0.75)


def test_a_prefetchers_last_batch_is_its_loaders():
    def ahead(loader):
        last = None
        for batch in loader:
            yield from [last] if last else []
            last = batch
        yield last

    model, loader = nn.Linear(8, 1), DataLoader(TensorDataset(torch.randn(16, 8)), 4)
    [source] = watched(model, ahead(loader), lambda x: model(x).square().mean())
    assert (source.role, source.length) == ("training", 4)


def test_the_target_of_a_written_out_loss_is_a_label():
    model, y = nn.Linear(8, 1), torch.arange(16.0).view(4, 4, 1)
    batches = zip(torch.randn(4, 4, 8), y, strict=True)
    [source] = watched(model, batches, lambda x, y: (model(x) - y).square().mean())
    assert [(each.shape, each.min, each.max) for each in source.labels] == [((4, 1), 0, 15)]


@pytest.mark.parametrize(
    "odd",
    [
        torch.zeros(0, 3),
        torch.tensor(2),
        torch.eye(3).to_sparse(),
        torch.ones(3, dtype=torch.cfloat),
        torch.ones(3, dtype=torch.bool),
        torch.ones(2, 3, device="meta"),
        torch.full((2, 3), torch.nan),
        torch.ones(2, 3).to(torch.float8_e4m3fn),
    ],
)
def test_an_odd_input_does_not_hide_the_others(odd):
    class Net(nn.Linear):
        def forward(self, x, extra):
            return super().forward(x)

    model = Net(8, 1)
    [source] = watched(model, zip(torch.randn(4, 4, 8)), lambda x: model(x, odd).square().mean())
    assert source.inputs[0].shape == (4, 8)


def test_no_data_set_is_asked_for_a_sample():
    class Counted(TensorDataset):
        asked = 0

        def __getitem__(self, index):
            Counted.asked += 1
            return super().__getitem__(index)

    model, loader = nn.Linear(8, 1), DataLoader(Counted(torch.randn(640, 8)), 16)
    watched(model, islice(loader, 4), lambda x: model(x).square().mean())
    assert Counted.asked == 64


def test_a_data_sets_tensors_can_still_be_resized():
    """torch refuses that for good once numpy has seen their memory."""
    model, rows, chosen = nn.Linear(4, 1), [torch.randn(4) for _ in range(16)], torch.randperm(16)
    loader = DataLoader([(row,) for row in rows], 4, sampler=chosen)
    assert watched(model, loader, lambda x: model(x).sum())[0].samples == 16
    assert [len(tensor.resize_(1000)) for tensor in (rows[0], chosen)] == [1000, 1000]
