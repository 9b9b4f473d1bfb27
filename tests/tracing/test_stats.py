import gc
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import modinspect
from modinspect.runtime.model.summaries import norm_of, summary_of


class Mlp(nn.Module):
    def __init__(self, inplace):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(4, 6), nn.ReLU(inplace), nn.Linear(6, 2)

    def forward(self, x):
        return {"loss": self.down(self.act(self.up(x))).square().sum()}


def assert_describes(stats, tensor):
    values = tensor.detach().double()
    expected = values.min(), values.max(), values.mean(), values.std()
    found = stats.min, stats.max, stats.mean, stats.std
    assert found == pytest.approx([float(x) for x in expected], rel=1e-4, abs=1e-7)
    assert stats.zeros == int((values == 0).sum())


@pytest.mark.parametrize("form", ["eager", "scripted", "exported"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4)], ids=["plain", "a view"])
def test_values_and_gradients_are_those_before_an_in_place_change(form, inplace, shape):
    oracle, x = Mlp(inplace=False), torch.randn(shape)
    hidden = oracle.up(x)
    active = oracle.act(hidden)
    hidden.retain_grad(), active.retain_grad()
    oracle.down(active).square().sum().backward()

    model = Mlp(inplace)
    if form != "eager":
        model = torch.jit.script(model) if form == "scripted" else torch.export.export(model, (x,))
    report = modinspect.trace(model, x, stats=True)
    calls = {call.fqn: call.stats for call in report.calls}
    for fqn, tensor in (("up", hidden), ("act", active)):
        assert_describes(calls[fqn].output, tensor)
        assert_describes(calls[fqn].gradient, tensor.grad)
    norms = {name: float(p.grad.norm()) for name, p in oracle.named_parameters()}
    assert {row.name: row.grad_norm for row in report.tensors} == pytest.approx(norms, rel=1e-5)


def test_an_overflow_in_float16_shows_in_its_first_call():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    for layer in model:
        nn.init.constant_(layer.weight, 100)
    for precision in ({"dtype": "fp16"}, {"autocast": torch.float16}):
        report = modinspect.trace(model, torch.ones(2, 4), stats=True, **precision)
        assert [call.stats.output.inf for call in report.calls[1:]] == [0, 8, 8]
        assert report.calls[1].stats.output.max == 400
        (finding,) = modinspect.lint(
            model, torch.ones(2, 4), select="non-finite-output", **precision
        ).findings
        assert finding.subjects == ("1",)
    assert all(p.dtype == torch.float32 and p.eq(100).all() for p in model.parameters())


def test_a_cast_model_gets_its_own_values_and_buffers_back():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = {name: (t.data_ptr(), t.clone()) for name, t in model.state_dict().items()}
    report = modinspect.trace(model, torch.randn(3, 4), dtype="bfloat16")
    assert {row.dtype for row in report.tensors} == {"bfloat16", "int64"}
    for name, tensor in model.state_dict().items():
        assert tensor.data_ptr() == before[name][0] and torch.equal(tensor, before[name][1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_gets_its_gradient(reentrant):
    class Checkpointed(Mlp):
        def forward(self, x):
            return checkpoint(self.down, self.up(x), use_reentrant=reentrant)

    report = modinspect.trace(Checkpointed(False), torch.randn(3, 4), stats=True)
    assert any(call.stats.gradient for call in report.calls if call.fqn == "down")


def test_no_activation_is_kept():
    model, alive = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Identity()), []
    model[0].register_forward_hook(lambda _, __, output: alive.append(weakref.ref(output)))
    model[2].register_forward_hook(lambda *_: alive.append((gc.collect(), alive[0]())[1]))
    modinspect.trace(model, torch.randn(2, 4), stats=True)
    assert alive[1] is None


def test_whole_numbers_and_shapes_alone_have_no_statistics():
    (call,) = modinspect.trace(nn.Identity(), torch.arange(3), stats=True).calls
    assert (call.stats.output, call.stats.gradient) == (None, None)
    report = modinspect.trace(nn.Linear(2, 2), torch.ones(1, 2), stats=True, fake=True)
    assert report.calls[0].stats is None and "--stats needs values" in report.notes[0]


@given(
    st.lists(st.floats(width=32) | st.just(0.0), min_size=2, max_size=20),
    st.sampled_from([1, 40_000]),
)
def test_summaries_match_torch_in_double_precision(numbers, repeats):
    tensor = torch.tensor(numbers).repeat(repeats)
    stats, finite = summary_of(tensor).stats(), tensor[tensor.isfinite()].double()
    assert (stats.nan, stats.inf) == (int(tensor.isnan().sum()), int(tensor.isinf().sum()))
    if len(finite) > 1:
        size = float(finite.abs().max())
        assert (stats.min, stats.max) == (float(finite.min()), float(finite.max()))
        assert stats.zeros == int((finite == 0).sum())
        assert stats.mean == pytest.approx(float(finite.mean()), abs=1e-5 * size)
        assert stats.std == pytest.approx(float(finite.std()), rel=2e-3, abs=1e-12 * size)
    norm = float(tensor.double().norm())
    assert norm_of(tensor) == (
        pytest.approx(norm, rel=1e-3, abs=0) if math.isfinite(norm) else None
    )


def test_a_weight_that_is_quantized_by_channel_has_values():
    model, weight = nn.Identity(), torch.tensor([[1.0, 2.0], [-4.0, 8.0]])
    scales, zeros = torch.tensor([0.5, 2.0]), torch.zeros(2, dtype=torch.int64)
    model.register_buffer(
        "weight", torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    )
    assert_describes(modinspect.params(model, stats=True).tensors[0].stats, weight)
