import argparse

import numpy as np
import pytest
import torch
from torch import nn

from modinspect import formats
from tests.files.models import trained
from tests.files.oracle import entries_of, report_on


def weights(size):
    return nn.Linear(size, 1, bias=False).state_dict()


def optimizer():
    return trained()[1].state_dict()


def test_a_training_checkpoint_lists_its_sections(save):
    model, adam = trained()
    checkpoint = {
        "epoch": 3,
        "loss": torch.tensor(0.25),
        "best": np.float64(0.5),
        "args": argparse.Namespace(lr=0.1),
        "optimizer": adam.state_dict(),
        "ema": weights(5),
        "model": model.state_dict(),
    }
    report = report_on(save(checkpoint))
    assert (report.section, report.totals.unique) == ("model", 211)
    assert [(s.key, s.tensors, s.numel, s.value) for s in report.sections] == [
        ("epoch", 0, 0, "3"),
        ("loss", 1, 1, "0.25"),
        ("best", 0, 0, "0.5"),
        ("args", 0, 0, "lr=0.1"),
        ("optimizer", 21, 2 * 200 + 7, None),
        ("ema", 1, 5, None),
        ("model", 12, 220, None),
    ]
    assert report.notes == ("Took the section model as the model. --key takes another: ema.",)


@pytest.mark.parametrize(
    "name",
    [
        "state_dict",
        "model",
        "model_state_dict",
        "model_state",
        "net",
        "module",
        "MODEL",
        "params_ema",
        "my_net",
    ],
)
def test_the_model_is_found_by_the_names_that_people_use(save, name):
    report = report_on(save({"opt": optimizer(), "rng": torch.ones(9), name: weights(5)}))
    assert (report.section, report.totals.unique, report.notes) == (name, 5, ())


@pytest.mark.parametrize(
    ("build", "path", "unique", "rival"),
    [
        (
            lambda: {"model_ema": weights(2), "net_g": weights(3), "epoch": 1},
            ("net_g",),
            3,
            "model_ema",
        ),
        (lambda: {"G": weights(2), "D": weights(3)}, ("G",), 2, "D"),
        (lambda: {"model": None, "ema": nn.Linear(3, 1)}, ("ema",), 4, None),
        (
            lambda: {"state": {"model": weights(2), "optimizers": [optimizer()]}},
            ("state", "model"),
            2,
            None,
        ),
        (lambda: (weights(2), optimizer(), 7), (0,), 2, None),
        (lambda: argparse.Namespace(model=weights(2)), ("model",), 2, None),
        (lambda: {"model": {"encoder": weights(2), "decoder": weights(3)}}, ("model",), 5, None),
        (lambda: {"a": {"w": torch.ones(2)}, "b": {"w": torch.ones(3)}}, (), 5, None),
        (lambda: {"weights": [torch.ones(2)], "biases": [torch.ones(3)]}, (), 5, None),
        (lambda: {"model": torch.ones(2), "net": torch.ones(3)}, (), 5, None),
        (lambda: {**weights(2), "optimizer": optimizer(), "epoch": 1}, (), 2, None),
        (lambda: {**weights(2), "_extra_state": {"t": torch.ones(3)}}, (), 5, None),
        (
            lambda: {f"w{n}": torch.ones(1) for n in range(1500)} | {"o": optimizer()},
            (),
            1500,
            None,
        ),
        (optimizer, (), 0, "optimizer"),
    ],
)
def test_what_is_taken_as_the_model(save, build, path, unique, rival):
    file = save(build())
    report = report_on(file)
    assert (formats.read_inventory(file).section_path, report.totals.unique) == (path, unique)
    assert [rival in note for note in report.notes] == ([True] if rival else [])


def test_key_takes_any_section(save, cli):
    path = save({"model": weights(2), "a.b": weights(3), "ema": {"module": weights(4)}, "epoch": 1})
    assert entries_of(path, "a.b")["weight"].shape == (1, 3)
    assert entries_of(path, "ema.module")["weight"].shape == (1, 4)
    assert list(entries_of(path, "ema")) == ["module.weight"]
    for key in ("emma", "epoch"):
        result = cli("params", path, "--key", key)
        assert result.code == 2
        assert f"no section {key} with tensors. It has: model, a.b, ema." in result.err
    assert "has no sections" in cli("params", save(weights(2)), "--key", "model").err


def test_a_checkpoint_that_holds_itself(save):
    checkpoint = {"model": {"w": torch.ones(2)}, "epoch": 1}
    checkpoint["self"] = checkpoint["model"]["up"] = checkpoint
    assert list(entries_of(save(checkpoint))) == ["w"]


@pytest.mark.parametrize("side", ["scaler_state_dict", "loss_weights", "model_params"])
def test_a_real_state_dict_beats_a_name_that_resembles_one(side, tmp_path):
    held = {side: {"a": torch.ones(1)}, "actor": torch.nn.Linear(3, 3).state_dict(), "epoch": 1}
    torch.save(held, tmp_path / "m.pt")
    assert formats.read_inventory(tmp_path / "m.pt").section == "actor"
