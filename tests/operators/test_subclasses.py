import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from modinspect.runtime.loading import load
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.recording.operators import OperatorWatch, operator_name
from modinspect.runtime.step import Step
from modinspect.settings.options import Options
from modinspect.subject import Subject


@pytest.fixture
def sharded():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    # Sizes that no other test has: DTensor plans an operator only the first time.
    model = nn.Sequential(nn.Linear(7, 26, bias=False), nn.Linear(26, 7, bias=False))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    yield parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    dist.destroy_process_group()


@pytest.mark.parametrize(("desugar", "width"), [(True, 13), (False, 26)])
def test_listeners_see_either_the_shards_or_the_whole(sharded, desugar, width):
    products, options = [], Options(backward=False)

    def note(ran):
        if operator_name(ran.operator) == "aten.mm":
            products.append((ran.frame.fqn, tuple(ran.args[1].shape)))

    with (
        Step(load(Subject(sharded)), options) as step,
        OperatorWatch(step.recorder, after=[note], desugar=desugar),
    ):
        step.forward(Inputs(args=(torch.ones(3, 7),))).wait()
    assert products == [("0", (7, width)), ("1", (width, 7))]
