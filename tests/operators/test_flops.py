from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from modinspect.report.cost import Flops
from modinspect.runtime.cost.formulas import counter_for
from sample_models.resnet import resnet18
from tests.operators.models import Apply, Checkpointed, EndsInLayer, Residual, by_name


def by_torch(model, *args):
    with FlopCounterMode(display=False) as forward:
        output = model(*args)
    with FlopCounterMode(display=False) as backward:
        (output[0] if isinstance(output, tuple) else output).sum().backward()
    return Flops(forward.get_total_flops(), backward.get_total_flops())


@pytest.mark.parametrize("kind", ["eager", "scripted", "traced", "exported", "decomposed", "fake"])
def test_each_layer_has_its_value_on_paper(cost, kind):
    model, x = Residual(), torch.randn(2, 3, 5, 5)
    if kind == "scripted":
        model = torch.jit.script(model)
    elif kind == "traced":
        model = torch.jit.trace(model, x, check_trace=False)
    elif kind in ("exported", "decomposed"):
        model = torch.export.export(model, (x,))
        model = model.run_decompositions() if kind == "decomposed" else model
    calls = by_name(cost(model, x, fake=kind == "fake"))
    stem, body, shortcut = (2 * 50 * weights for weights in (4 * 3 * 9, 8 * 4 * 9, 8 * 4))
    assert calls["stem"].flops == Flops(stem, stem)  # the input needs no gradient
    assert calls["body"].flops == calls["body.0"].flops == Flops(body, 2 * body)
    assert calls["shortcut"].flops == Flops(shortcut, 2 * shortcut)
    assert calls["drop"].flops == calls[""].self_flops == Flops(0, 0)
    assert calls[""].flops == by_torch(Residual(), x)


def test_resnet18(cost):
    model = resnet18()
    report = cost(model, torch.randn(1, 3, 224, 224))
    assert report.calls[0].flops.forward == 3_628_146_688
    downsample = by_name(report)["layer2.0.downsample"].flops
    assert downsample.forward + downsample.backward == 38_535_168
    assert report.cost.uncounted == ()


@pytest.mark.parametrize(
    ("layer", "shape", "multiply_adds"),
    [
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 9), 2 * 4 * 6 * 4 * 3),
        (nn.Conv1d(4, 6, 3), (4, 9), 7 * 6 * 4 * 3),
        (nn.Conv2d(4, 6, 3, dilation=2, padding="same"), (1, 4, 5, 5), 25 * 6 * 4 * 9),
        (nn.Conv2d(4, 6, 3, groups=2), (1, 4, 5, 5), 9 * 6 * 2 * 9),
        (nn.Conv2d(4, 4, 3, groups=4), (1, 4, 5, 5), 9 * 4 * 9),
        (nn.Conv3d(2, 3, 2), (1, 2, 3, 3, 3), 8 * 3 * 2 * 8),
        (nn.ConvTranspose2d(4, 6, 2, stride=2), (1, 4, 3, 3), 9 * 4 * 6 * 4),
        (nn.ConvTranspose2d(4, 6, 2, groups=2), (1, 4, 3, 3), 9 * 4 * 3 * 4),
        (nn.Linear(4, 6), (2, 3, 4), 6 * 4 * 6),
        (nn.Linear(4, 6), (4,), 4 * 6),
    ],
    ids=str,
)
def test_each_gradient_of_a_layer_costs_what_forward_did(cost, layer, shape, multiply_adds):
    once, x = 2 * multiply_adds, torch.randn(shape)
    assert by_torch(layer, x).forward == once
    assert cost(layer, x).calls[0].flops == Flops(once, once)
    assert cost(layer, x.requires_grad_()).calls[0].flops == Flops(once, 2 * once)
    assert cost(layer.requires_grad_(False), x).calls[0].flops == Flops(once, once)


@pytest.mark.parametrize(
    ("function", "shapes", "multiply_adds"),
    [
        (lambda a, b: torch.einsum("bij,bjk->bik", a, b), [(2, 3, 4), (2, 4, 5)], 120),
        (torch.matmul, [(2, 1, 3, 4), (6, 4, 5)], 720),
        (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 120),
        (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
        (lambda a, b: torch.addmm(a.new_ones(3, 5), mat1=a, mat2=b, alpha=2), [(3, 4), (4, 5)], 60),
        (lambda a, b: a.new_ones(3, 5).addmm_(a, b), [(3, 4), (4, 5)], 60),
        (torch.mv, [(3, 4), (4,)], 12),
        (torch.addmv, [(3,), (3, 4), (4,)], 12),
        (torch.addr, [(3, 4), (3,), (4,)], 12),
        (torch.dot, [(7,), (7,)], 7),
        (torch.conv_tbc, [(5, 2, 3), (2, 3, 4), (4,)], 4 * 2 * 4 * 2 * 3),
    ],
)
def test_products(cost, function, shapes, multiply_adds):
    report = cost(Apply(lambda _, *weights: function(*weights), *shapes), torch.ones(1))
    assert report.calls[0].flops.forward == 2 * multiply_adds
    assert report.cost.uncounted == ()


@pytest.mark.parametrize(
    ("left", "right"), [((16, 8), (2, 8, 24)), ((16, 16), (16, 24)), ((2, 16, 8), (8, 16))]
)
def test_a_grouped_product_uses_each_row_once(cost, left, right):
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    model = Apply(lambda a, b: torch._grouped_mm(a, b, offsets), right, dtype=torch.bfloat16)
    flops = cost(model, torch.randn(left, dtype=torch.bfloat16), backward=False).calls[0].flops
    assert flops.forward == 2 * left[-2] * left[-1] * right[-1]


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], ids=str)
@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_is_the_same_with_every_kernel(cost, kernel, key_heads, fake):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    model = Apply(attend, (2, key_heads, 6, 8), (2, key_heads, 6, 8))
    with sdpa_kernel(kernel):
        report = cost(model, torch.randn(2, 4, 5, 8, requires_grad=True), fake=fake)
    product = 2 * (2 * 4) * 5 * 6 * 8
    # The fused kernel computes the scores again in backward.
    assert report.calls[0].flops == Flops(2 * product, (4 + (kernel != SDPBackend.MATH)) * product)


@pytest.mark.parametrize("backward", [True, False])
def test_an_encoder_layer_in_eval_is_not_hidden_by_its_fast_path(cost, backward):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    report = cost(layer, torch.randn(2, 5, 8), backward=backward)
    assert report.calls[0].flops.forward == 2 * 10 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8)


@pytest.mark.parametrize("how", ["eager", "fake", "scripted"])
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers(cost, kind, gates, how):
    layer = kind(3, 5, num_layers=2, bidirectional=True, batch_first=True)
    model = nn.Sequential(layer)
    model = torch.jit.trace(model, torch.randn(2, 7, 3)) if how == "scripted" else model
    report = cost(model, torch.randn(2, 7, 3), fake=how == "fake")
    assert report.calls[0].flops.forward == 2 * 14 * 2 * gates * 5 * ((3 + 5) + (10 + 5))
    assert report.cost.uncounted == ()


def test_the_fused_lstm_counts_as_torch_counts_the_unfused_one(cost):
    layer = nn.LSTM(3, 5, num_layers=2, bias=False)
    x, h, c = (torch.randn(s, requires_grad=True) for s in ((7, 2, 3), (2, 2, 5), (2, 2, 5)))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = by_torch(layer, x, (h, c))
    assert cost(layer, x, (h, c)).calls[0].flops == expected


@pytest.mark.parametrize("kind", [Checkpointed, EndsInLayer])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputing_is_backward_work_of_the_call_that_checkpoints(cost, kind, reentrant):
    model, x, product = kind(reentrant), torch.randn(2, 4), 2 * 2 * 4 * 4
    report = cost(model, x)
    assert report.calls[0].flops == by_torch(model, x)
    assert report.calls[0].flops.forward == 4 * product
    assert report.calls[0].self_flops == Flops(product, 3 * product)
    assert {call.flops.forward for call in report.calls if call.recompute} == {0}


def test_a_gradient_that_forward_asks_for_is_forward_work(cost):
    def slope(x, weight):
        return torch.autograd.grad((x @ weight).tanh().sum(), x, create_graph=True)[0]

    model, x = Apply(slope, (4, 4)), torch.randn(2, 4, requires_grad=True)
    assert cost(model, x).calls[0].flops.forward == 2 * 64


def test_only_the_branch_taken_counts(cost):
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x @ x @ x, (x,))

    program = torch.export.export(Branches(), (torch.ones(3, 3),))
    counts = [cost(program, sign * torch.ones(3, 3)).calls[0].flops.forward for sign in (1, -1)]
    assert counts == [54, 108]


def test_work_on_another_thread_is_not_left_out_in_silence(cost):
    class Threaded(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self[0], x).result()

    report = cost(Threaded(nn.Linear(4, 4)), torch.ones(4))
    assert "Operators on other threads are not seen or counted: those of 0." in report.notes


def test_a_tensor_subclass_counts_as_the_operators_that_it_becomes(cost):
    ragged = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(1, 4)], layout=torch.jagged)
    assert cost(nn.Linear(4, 4), ragged).calls[0].flops == Flops(2 * 3 * 16, 2 * 3 * 16)


def test_backward_is_null_where_none_ran(cost):
    report = cost(nn.Linear(4, 4), torch.randn(2, 4), backward=False)
    assert report.calls[0].flops == Flops(64, None)
    assert report.calls[0].memory.saved is report.cost.activations is None


def test_inference_tensors_count_like_others(cost):
    with torch.inference_mode():
        layer = nn.Linear(4, 4).requires_grad_(False)
    model = Apply(torch.inference_mode()(lambda x: layer(x * 2)))
    assert cost(model, torch.randn(2, 4)).calls[0].flops.forward == 64


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers(cost):
    quantized = torch.ao.nn.quantized
    model = nn.Sequential(
        quantized.Quantize(0.1, 0, torch.quint8), quantized.Conv2d(3, 4, 3), quantized.Linear(3, 2)
    )
    calls = by_name(cost(model, torch.randn(1, 3, 5, 5)))
    assert (calls["1"].flops.forward, calls["2"].flops.forward) == (2 * 36 * 27, 2 * 12 * 6)


def test_heavy_operators_with_no_formula_are_listed(cost):
    def heavy(x, weight):
        spread = torch.sparse.mm(torch.eye(4).to_sparse(), weight)
        light = F.interpolate(x[None], scale_factor=2, mode="linear").cummax(0)[0].norm()
        return torch.fft.rfft(x).abs().sum() + torch.linalg.inv(weight) + spread + light

    report = cost(Apply(heavy, (4, 4)), torch.randn(2, 4), backward=False)
    assert report.cost.uncounted == ("aten._fft_r2c", "aten._sparse_addmm", "aten.linalg_inv_ex")


def test_a_librarys_operator_is_listed_until_it_registers_a_formula(cost):
    @torch.library.custom_op("flop_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert cost(Apply(twice), torch.ones(3)).cost.uncounted == ("flop_test.twice",)
    register_flop_formula(torch.ops.flop_test.twice)(lambda shape, out_shape: shape.numel())
    report = cost(Apply(twice), torch.ones(3))
    assert (report.calls[0].flops.forward, report.cost.uncounted) == (3, ())


def test_the_operators_of_mps_count_what_a_cpu_does_for_the_same_layers(cost):
    """No MPS device is at hand, so the formulas get the arguments that the schemas describe."""

    def count(name, result, *args):
        operator = getattr(torch.ops.aten, name).default
        assert len(args) == len(operator._schema.arguments)
        return counter_for(operator)(args, {}, result)

    x = torch.randn(5, 2, 4, requires_grad=True)
    linear, lstm = nn.Linear(4, 3), nn.LSTM(4, 3, num_layers=2, bidirectional=True)
    y, weights, settings = linear(x), list(lstm.parameters()), (True, 2, 0.0, True, True, False)
    assert cost(linear, x).calls[0].flops == Flops(
        count("linear", y, x, linear.weight, linear.bias),
        count("linear_backward", None, x, y, linear.weight, [True] * 3),
    )
    assert cost(lstm, x).calls[0].flops == Flops(
        count("_lstm_mps", None, x, [], weights, *settings),
        count("lstm_mps_backward", None, *[None] * 5, x, None, [], weights, *settings),
    )
