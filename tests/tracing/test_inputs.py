import shlex

import numpy as np
import pytest
import torch
from torch import nn

import modinspect
from sample_models import scriptable, shapes
from sample_models.tiny_lm import TinyLM

# Each model, and the shapes that it was written for. None stands for a free size.
GUESSES = {
    "mlp": (shapes.mlp, [(2, 784)]),
    "lenet": (shapes.LeNet, [(2, 1, 28, 28)]),
    "lenet for 32": (lambda: shapes.LeNet(1, 400), [(2, 1, 32, 32)]),
    "lenet that runs on a wrong size": (lambda: shapes.LeNet(3, 16), [(2, 3, 16, 16)]),
    "head first": (shapes.HeadFirst, [(2, 3, 64, 64)]),
    "tokens": (TinyLM, [(2, None)]),
    "lstm": (scriptable.Recurrent, [(2, None, 4)]),
    "1-d": (shapes.conv1d, [(2, 2, None)]),
    "3-d": (shapes.conv3d, [(2, 2, None, None, None)]),
    "deep strides": (shapes.deep_strides, [(2, 2, None, None)]),
    "two widths": (shapes.TwoWidths, [(2, 5), (2, 9)]),
    "image and text": (shapes.ImageAndText, [(2, 3, None, None), (2, None)]),
    "joined": (shapes.Joined, [(2, None), (2, None)]),
    "packed": (shapes.Packed, [(2, None), (2,)]),
    "patches": (shapes.Patches, [(2, 3, 96, 96)]),
    "short context": (shapes.ShortContext, [(2, None)]),
    "unpacks": (shapes.Unpacks, [(2, None, 6)]),
    "user and item": (shapes.UserAndItem, [(2,), (2,)]),
    "conditional": (shapes.Conditional, [(2, 100), (2,)]),
    "video": (lambda: shapes.Video(3, 4, 3), [(2, None, 3, 32, 32)]),
    "channels last": (shapes.ChannelsLast, [(2, 32, 32, 3)]),
    "bare": (shapes.Bare, [(2, 13)]),
    "fixed length": (shapes.bag_of_positions, [(2, 5)]),
    "transformer": (lambda: nn.Transformer(8, 2, 1, 1, 8), [(None, 2, 8)] * 2),
    "attention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True), [(2, None, 8)] * 3),
    "half": (lambda: nn.Linear(3, 2).bfloat16(), [(2, 3)]),
}


@pytest.mark.parametrize("name", GUESSES)
@pytest.mark.parametrize("form", ["eager", "scripted", "fake"])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_inputs_are_guessed_and_the_printed_guess_repeats_them(name, form, tmp_path):
    if form == "fake" and name in ("packed", "short context"):
        pytest.skip("only values show what these need")
    build, expected = GUESSES[name]
    target, fake = build(), form == "fake"
    if form == "scripted":
        torch.jit.save(torch.jit.script(target), target := tmp_path / "model.pt")
    report = modinspect.trace(target, fake=fake)
    assert report.error is None and report.backward
    for value, shape in zip(report.calls[0].inputs, expected, strict=True):
        assert all(want in (None, got) for got, want in zip(value.shape, shape, strict=True))
    again = modinspect.trace(target, input=shlex.split(report.run.guess)[1::2], fake=fake)
    assert (again.calls, again.run.guess) == (report.calls, None)


@pytest.mark.parametrize("guessed", [False, True])
@pytest.mark.parametrize(
    ("build", "shape", "dtype"),
    [
        (shapes.LiftedSpectral, "2x32x5", "float32"),
        (shapes.ScaledInFullPrecision, "2x3", "bfloat16"),
        (shapes.ComplexFirst, "2x3", "complex64"),
        (lambda: nn.Linear(3, 2, dtype=torch.complex64), "2x3", "complex64"),
    ],
)
def test_the_input_has_the_type_that_its_layer_takes(build, shape, dtype, guessed):
    report = modinspect.trace(build(), input=() if guessed else shape)
    assert (report.error, report.calls[0].inputs[0].dtype) == (None, dtype)


def test_real_data_for_weights_that_are_all_complex():
    report = modinspect.trace(shapes.Spectral(), input="2x32x3")
    assert (report.error, report.calls[0].inputs[0].dtype) == (None, "float32")


def test_no_guess_runs(cli, samples):
    spec = f"{samples}/shapes.py:Impossible"
    result = cli("trace", spec, "--init", "in_features=3", "--init", "out_features=2")
    assert result.code == 2
    for text in ("forward(x, scale)", "2x3: ValueError: needs a full deck", "x=SHAPE --value"):
        assert text in result.err
    assert "--input 2x3" not in result.err


@pytest.mark.parametrize(
    "typed",
    [
        "1x3x9x9",
        "1,3,9,9",
        "(1, 3, 9, 9)",
        "[1,3,9,9,]",
        "1X3×9*9",
        " 1 3 9 9 ",
        "input=1x3x9x9:f32",
        "torch.Size([1, 3, 9, 9])",
        "input = 1 x 3 x 9 x 9 : torch.float",
        "'1x3x9x9:Float32'",
    ],
)
def test_shapes_as_people_type_them(typed):
    (value,) = modinspect.trace(nn.Conv2d(3, 1, 3), input=typed).calls[0].inputs
    assert (value.shape, value.dtype) == ((1, 3, 9, 9), "float32")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["Bx3"], "'B' is not a size"),
        (["-1x3"], "'-1' is not a size"),
        (["2x"], "a size is missing"),
        (["0x3"], "at least 1"),
        (["1,000"], "no separators"),
        (["2x3:float33"], "'float33' is not a dtype"),
        (["inptu=2x3"], "Did you mean input"),
        (["2x3", "2x3"], "no argument left"),
        (["99999999x99999999"], "does not fit in memory"),
    ],
)
def test_a_bad_input_names_its_cause(typed, cause):
    with pytest.raises(modinspect.InspectError, match=cause):
        modinspect.trace(nn.Linear(3, 1), input=typed)


def test_a_shape_without_a_dtype_becomes_ids_where_the_model_takes_ids():
    report = modinspect.trace(shapes.ImageAndText(), input=["3x3x8x8", "3x6"])
    assert [value.dtype for value in report.calls[0].inputs] == ["float32", "int64"]
    assert (report.error, report.run.guess) == (None, None)


def test_the_users_shape_is_never_repaired():
    report = modinspect.trace(shapes.LeNet(), input="2x1x35x35")
    assert report.calls[0].inputs[0].shape == (2, 1, 35, 35) and "is invalid" in report.error


def test_an_input_left_out_is_guessed_in_the_users_batch_size():
    report = modinspect.trace(shapes.TwoWidths(), input="b=7x9")
    assert [value.shape for value in report.calls[0].inputs] == [(7, 5), (7, 9)]


def test_lightnings_example_input():
    model = nn.Linear(3, 1)
    model.example_input_array = torch.ones(5, 6, 3)
    assert modinspect.trace(model).calls[0].inputs[0].shape == (5, 6, 3)


def test_input_files(tmp_path):
    a, b = torch.ones(3, 5), torch.ones(3, 9)
    torch.save((a, b), tmp_path / "tuple.pt")
    torch.save({"b": b, "a": a}, tmp_path / "dict.pt")
    np.savez(tmp_path / "named.npz", b=np.ones((3, 9)), a=np.ones((3, 5)))
    np.savez(tmp_path / "unnamed.npz", a.numpy(), b.numpy())
    np.save(tmp_path / "first.npy", np.ones((3, 5)))
    torch.save(a, tmp_path / "first.pt")
    for file in tmp_path.iterdir():
        report = modinspect.trace(shapes.TwoWidths(), input_file=file)
        assert report.error is None
        assert [value.shape for value in report.calls[0].inputs] == [(3, 5), (3, 9)]


def test_values_for_other_arguments(cli, samples):
    build = f"{samples}/shapes.py:Impossible", "--init=in_features=3", "--init", "out_features = 2"
    result = cli("trace", *build, "--input", "77x3", "--value", "scale=0.5", "--format", "json")
    assert (result.code, result.model["run"]["guess"]) == (0, None)
