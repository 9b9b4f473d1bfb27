"""Every kind of model gives the report of the eager model that it was made from."""

import pytest
import torch
from torch import nn

import modinspect
from sample_models import scriptable, tracking
from sample_models.tiny_lm import TinyLM
from sample_models.tracking import features

MODELS = {
    "tiny lm": lambda: (TinyLM(), torch.randint(50, (2, 5))),
    "residual": lambda: (tracking.Residual(), features()),
    "fan-out": lambda: (tracking.FanOut(), torch.randn(2, 3, 4)),
    "twice": lambda: (tracking.Twice(), features()),
    "lstm": lambda: (scriptable.Recurrent(), torch.randn(2, 3, 4)),
}


def outline(report, shapes=True):
    assert report.error is None
    calls = [(call.fqn, call.type, call.parent) for call in report.calls]
    values = [[v.shape for v in (*call.inputs, call.outputs[0])] for call in report.calls if shapes]
    gradients = {row.name: row.has_grad for row in report.tensors}
    return calls, values, report.backward, report.totals, report.shared, gradients, report.uncalled


def saved(module, folder):
    torch.jit.save(module, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_live_and_saved(name, tmp_path):
    model, x = MODELS[name]()
    eager = outline(modinspect.trace(model, x))
    for module in (torch.jit.script(model), torch.jit.trace(model, x)):
        module(x)  # markers are ignored in a module that has run
        assert outline(modinspect.trace(module, x)) == eager
        assert outline(modinspect.trace(saved(module, tmp_path), x)) == eager
        assert outline(modinspect.trace(saved(module, tmp_path), x, fake=True))[:3] == eager[:3]


@pytest.mark.parametrize("value", [3.0, -1.0, 0.5])
def test_branches_and_loops_are_those_that_ran(value, tmp_path):
    model, x = scriptable.Branching(), torch.full((2, 4), value)
    report = modinspect.trace(saved(torch.jit.script(model), tmp_path), x)
    assert outline(report) == outline(modinspect.trace(model, x))
    assert sum(call.fqn == "loop" for call in report.calls) == int(abs(value))


def test_a_traced_archive_brings_its_inputs(tmp_path):
    report = modinspect.trace(
        saved(torch.jit.trace(nn.Linear(4, 4), torch.ones(7, 3, 4)), tmp_path)
    )
    assert (report.calls[0].inputs[0].shape, report.run.guess) == ((7, 3, 4), None)


def test_a_scripted_method(tmp_path):
    path = saved(torch.jit.script(scriptable.Branching()), tmp_path)
    assert [call.fqn for call in modinspect.trace(path, method="encode").calls] == ["", "positive"]
    with pytest.raises(modinspect.InspectError, match=r"no method decode.*encode"):
        modinspect.trace(path, method="decode")


def test_a_scripted_child_in_a_python_model():
    child = tracking.Residual()
    eager = nn.Sequential(nn.Linear(4, 4), child, nn.Tanh())
    mixed = nn.Sequential(eager[0], torch.jit.script(child), eager[2])
    assert outline(modinspect.trace(mixed, features())) == outline(
        modinspect.trace(eager, features())
    )
    assert "modinspect" not in str(mixed[1].graph)


def test_an_error_inside_torchscript_marks_its_call():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Linear(5, 1))))
    report = modinspect.trace(model, features())
    assert [call.fqn for call in report.calls if call.error] == ["0.1"]
    with pytest.raises(RuntimeError) as eager:
        nn.Linear(5, 1)(features())
    assert report.error == f"Sequential.0.1 failed: RuntimeError: {eager.value}"


def test_a_live_scripted_module_keeps_its_state():
    module = torch.jit.script(scriptable.Counting())
    for _ in range(2):
        assert modinspect.trace(module, features(), mode="train").error is None
    assert module.runs == module.norm.num_batches_tracked == 0
    assert module.state.shape == (4,) and module.fc.weight.grad is None


def test_a_fork_runs_in_the_order_written(tmp_path):
    report = modinspect.trace(saved(torch.jit.script(scriptable.Forking()), tmp_path), features())
    assert [(call.fqn, call.parent) for call in report.calls] == [("", None), ("a", 0), ("b", 0)]
    assert report.backward == (0, 2, 1)


def test_an_instance_of_a_script_class_is_passed_over():
    report = modinspect.trace(torch.jit.script(scriptable.UsesScriptClass()), features())
    assert [value.shape for value in report.calls[1].outputs] == [(4,)]
    assert report.backward == (0, 1)


def test_lint_on_forms_whose_mode_is_not_a_plain_flag():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    modinspect.assert_clean(torch.jit.script(model), torch.ones(1, 4))
    modinspect.assert_clean(torch.jit.freeze(torch.jit.script(model.eval())), features())


def test_an_exported_module_has_no_guard_among_its_calls():
    module = torch.export.export(tracking.Twice(), (features(),)).module()
    report = modinspect.trace(module, features())
    assert ([call.fqn for call in report.calls], report.uncalled) == (["", "fc", "fc"], ())


def test_a_scripted_recurrent_layer_as_the_root():
    report = modinspect.trace(torch.jit.script(nn.LSTM(4, 6)))
    assert (report.error, report.backward) == (None, (0,))


@pytest.mark.parametrize(("value", "taken"), [(1.0, "a"), (-1.0, "b")])
def test_cond_and_while_loop_show_what_ran(value, taken):
    class Chooses(scriptable.Forking):
        def forward(self, x):
            x = torch.cond(x.sum() > 0, lambda x: self.a(x), lambda x: self.b(x), (x,))
            count = torch.tensor(0)
            return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, self.b(x)), (count, x))

    report = modinspect.trace(Chooses(), torch.full((2, 4), value))
    assert [call.fqn for call in report.calls] == ["", taken, "b", "b"]
    assert {row.name[0] for row in report.tensors if row.has_grad} == {taken, "b"}
    modinspect.assert_clean(Chooses(), torch.full((2, 4), value))


def test_a_frozen_module_says_what_it_cannot_show(tmp_path):
    model = nn.Sequential(nn.Linear(7, 5), nn.ReLU(), nn.Linear(5, 2)).eval()
    path = saved(torch.jit.freeze(torch.jit.script(model)), tmp_path)
    report = modinspect.trace(path)
    assert [call.outputs[0].shape for call in report.calls] == [(2, 2)]
    assert any("frozen" in note for note in report.notes)
    assert report.totals == modinspect.params(path).totals
    assert sum(row.numel for row in report.tensors if row.kind == "constant") == 52


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_exported_programs(name, decompose, tmp_path):
    model, x = MODELS[name]()
    program = torch.export.export(model, (x,))
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "m.pt2")
    report, eager = modinspect.trace(tmp_path / "m.pt2", trust=True), modinspect.trace(model, x)
    assert outline(report, shapes=name != "lstm") == outline(eager, shapes=name != "lstm")


@pytest.mark.parametrize("fake", [False, True])
def test_calls_in_exported_no_grad_and_autocast_blocks(fake, tmp_path):
    model, x = tracking.InBlocks(), features()
    program = torch.export.export(model, (x,))
    torch.export.save(program, tmp_path / "m.pt2")
    eager = modinspect.trace(model, x)
    for target in (program, tmp_path / "m.pt2"):
        report = modinspect.trace(target, trust=True, fake=fake)
        assert outline(report) == outline(eager)
        assert [call.outputs for call in report.calls] == [call.outputs for call in eager.calls]
    report = modinspect.trace(program.module(), x, fake=fake)
    assert [call.fqn for call in report.calls] == [call.fqn for call in eager.calls]
    assert (report.backward, report.uncalled) == (eager.backward, ())


def test_an_error_inside_an_exported_block_leaves_the_block():
    class Mixed(nn.Embedding):
        def forward(self, ids):
            with torch.autocast("cpu", torch.float16):
                return super().forward(ids)

    program = torch.export.export(Mixed(3, 4), (torch.tensor([0, 1]),))
    assert "index out of range" in modinspect.trace(program, torch.tensor([0, 3])).error
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


@pytest.mark.parametrize("fake", [False, True])
def test_an_exported_cond_is_part_of_the_call_around_it(fake):
    class Chooses(scriptable.Forking):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.a(x), lambda x: self.b(x), (x,))

    program = torch.export.export(nn.Sequential(Chooses()), (features(),))
    for target in (program, program.module()):
        report = modinspect.trace(target, features(), fake=fake)
        assert (report.error, [call.fqn for call in report.calls]) == (None, ["", "0"])


def test_a_traced_number_stays_a_number(tmp_path):
    path = saved(torch.jit.trace(scriptable.Sinusoid(4, 4), features()), tmp_path)
    assert torch.jit.load(path)(features()).dtype == torch.float32
    report = modinspect.trace(path)
    assert (report.error, report.calls[0].outputs[0].dtype) == (None, "float32")


def test_an_exported_program_refuses_other_shapes_and_needs_trust(tmp_path):
    program = torch.export.export(tracking.Twice(), (features(),))
    assert "exported for the shape 2x4" in modinspect.trace(program, input="3x4").error
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(modinspect.InspectError, match="--trust"):
        modinspect.trace(tmp_path / "m.pt2")


@pytest.mark.parametrize("name", ["residual", "fan-out", "twice"])
def test_a_graph_module_has_its_inlined_calls_back(name):
    model, x = MODELS[name]()
    report, eager = modinspect.trace(torch.fx.symbolic_trace(model), x), modinspect.trace(model, x)
    assert outline(report) == outline(eager)


def test_a_pickled_graph_module_needs_trust(tmp_path):
    torch.save(torch.fx.symbolic_trace(tracking.Twice()), tmp_path / "m.pt")
    with pytest.raises(modinspect.InspectError, match=r"(?s)reduce_graph_module.*--trust"):
        modinspect.trace(tmp_path / "m.pt")
    assert [c.fqn for c in modinspect.trace(tmp_path / "m.pt", trust=True).calls] == [
        "",
        "fc",
        "fc",
    ]


def test_wrappers_leave_no_trace_and_compile_nothing(tmp_path):
    def refuse(graph, inputs):
        raise AssertionError("compiled")

    model, x = MODELS["tiny lm"]()
    eager = outline(modinspect.trace(model, x))
    model.layers[1] = torch.compile(model.layers[1], backend=refuse)
    model.layers[2] = nn.DataParallel(model.layers[2])
    model.head.compile(backend=refuse)
    for wrapped in (model, torch.compile(model, backend=refuse), nn.DataParallel(model)):
        assert outline(modinspect.trace(wrapped, x)) == eager


def test_ddp_in_one_process_still_trains_afterwards(tmp_path):
    model, x = MODELS["tiny lm"]()
    eager = outline(modinspect.trace(model, x))
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        assert outline(modinspect.trace(wrapped, x)) == eager
        wrapped(x).sum().backward()
        assert model.embed.weight.grad is not None
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_quantized_weights_are_counted():
    model = torch.ao.quantization.quantize_dynamic(scriptable.Recurrent().eval())
    expected = sum(p.numel() for p in scriptable.Recurrent().parameters())
    report = modinspect.trace(model, torch.randn(2, 3, 4))
    assert (report.error, report.totals.unique) == (None, expected)


def test_fabrics_wrapper_is_left_out_of_the_names():
    from lightning.fabric import Fabric

    wrapped = Fabric(accelerator="cpu").setup_module(nn.Sequential(nn.Linear(2, 2)))
    report = modinspect.trace(wrapped, torch.ones(1, 2))
    assert [(call.fqn, call.type) for call in report.calls] == [("", "Sequential"), ("0", "Linear")]
