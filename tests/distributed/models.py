"""Targets for the jobs. Each is built on every rank, inside the process group."""

import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from sample_models.distributed import MLP_PLAN, Lopsided, ddp, deadlock, fsdp, tensor_parallel
from sample_models.tiny_lm import TinyLM

__all__ = ["ddp", "deadlock", "fsdp", "tensor_parallel"]

UNEVEN = {"vocabulary": 51, "width": 7}


def sharded(model, layers, **options):
    for layer in layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


# Sound models


def uneven():
    return fsdp(**UNEVEN)


def from_meta():
    with torch.device("meta"):
        model = TinyLM()
    sharded(model, model.layers).to_empty(device="cpu")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().normal_(std=0.1)
    return model


def cast():
    model = TinyLM().to(torch.float64)
    return sharded(model, model.layers)


def mixed_precision():
    model = TinyLM()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return sharded(model, model.layers, mp_policy=policy)


def grouped():
    model = TinyLM()
    return sharded(model, [[model.embed, model.head], model.extras["mix"], *model.layers])


def hybrid(**sizes):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = TinyLM(**sizes)
    return sharded(model, model.layers, mesh=grid)


def tensor_parallel_on_a_slice(**sizes):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = TinyLM(**sizes)
    return parallelize_module(model, grid["tp"], {"head": ColwiseParallel()})


def tied_parallel():
    model = TinyLM()
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh(), plan)
    model.head.weight = model.embed.weight
    return model


def dtensor_output():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6))
    plan = {"2": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
    return parallelize_module(model, mesh(), plan)


def two_dimensions(**sizes):
    grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = TinyLM(**sizes)
    for layer in model.layers:
        parallelize_module(layer, grid["tp"], MLP_PLAN)
    return sharded(model, model.layers, mesh=grid["dp"])


class Recomputed(TinyLM):
    def forward(self, tokens):
        x = self.extras["mix"](self.embed(tokens))
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x)


def recomputed():
    model = Recomputed()
    return sharded(model, model.layers)


def wrapped_layers():
    """FSDP is on the wrappers, which have no name."""
    model = TinyLM()
    for index, layer in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(layer)
    return sharded(model, model.layers)


def left_on_meta():
    with torch.device("meta"):
        model = TinyLM()
    return sharded(model, model.layers)


def starts_twice():
    dist.init_process_group("gloo")


def convnet():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)
    return nn.Sequential(*layers)


def ddp_with_buffers():
    """Only the third guess at its input runs."""
    return DDP(convnet(), find_unused_parameters=True)


def fsdp_after_bad_guesses():
    model = convnet()
    return sharded(model, [model[0], model[4]])


def own_batch():
    return DDP(nn.Linear(4, 4)), torch.randn(1 + 2 * dist.get_rank(), 4)


class LayerDrop(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[1](x) if not self.training or torch.rand([]) < 0.5 else x


def ddp_told_of_layer_drop():
    return DDP(LayerDrop(nn.Linear(4, 4), nn.Linear(4, 4)), find_unused_parameters=True)


class Relay(nn.Linear):
    def forward(self, x):
        token = torch.zeros(3)
        dist.send(token, 1) if dist.get_rank() == 0 else dist.recv(token, 0)
        dist.barrier()
        return super().forward(x)


def relay():
    return Relay(4, 4), torch.randn(2, 4)


# The same fault on every rank


def _with_dead_layer():
    model = TinyLM()
    model.spare = nn.Linear(8, 8)
    return model


def ddp_dead_layer():
    return DDP(_with_dead_layer())


def fsdp_dead_layer():
    model = _with_dead_layer()
    return sharded(model, model.layers)


class CheckpointedTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = checkpoint(self.shared, self.first(x), use_reentrant=True)
        return checkpoint(self.shared, x, use_reentrant=True)


def ddp_checkpointed_twice():
    return DDP(CheckpointedTwice())


def fsdp_nan_weight():
    """In the part that rank 1 holds."""
    model = nn.Linear(4, 4)
    model.weight.data[3, 3] = torch.nan
    return fully_shard(model)


def fsdp_wrong_input():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(5, 4))
    return sharded(model, model), torch.randn(2, 4)


# Ranks that differ


def lopsided():
    return Lopsided()


def lopsided_ddp():
    return DDP(Lopsided())


class Gated(nn.Module):
    """No call differs: rank 0 alone reads `gain`."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.layer(x) * (self.gain if dist.get_rank() == 0 else 1)


def gated_ddp():
    return DDP(Gated())


def gated_fsdp():
    return fully_shard(Gated())


def frozen_on_one():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].bias.requires_grad = dist.get_rank() == 0
    return DDP(model)


def wider_unsharded():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4 + 2 * dist.get_rank()))


def wider_on_one():
    model = wider_unsharded()
    return sharded(model, model)


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        return self.action(x)


def around(action):
    """Every rank ends in a collective, which follows the action."""
    model = nn.Sequential(nn.Linear(4, 4), Doing(action), nn.Linear(4, 4))
    return sharded(model, [model[0], model[2]])


def on_rank(rank, action):
    def act(x):
        if dist.get_rank() == rank:
            action()
        return x

    return around(act)


def lone_collective():
    return on_rank(0, lambda: dist.all_reduce(torch.ones(3)))


def unequal_sizes():
    """gloo would abort the process."""

    def reduce(x):
        dist.all_reduce(torch.ones(1 + 1000 * dist.get_rank()))
        return x

    return around(reduce)


def _fail():
    raise ValueError("a bad batch")


def raises_in_forward():
    return on_rank(1, _fail)


def raises_on_rank_0():
    return on_rank(0, _fail), torch.randn(2, 4)


def exits():
    return on_rank(1, sys.exit)


class _Fragile(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _fail() if dist.get_rank() == 1 else gradient


def raises_in_backward():
    return around(_Fragile.apply)


def raises_while_built():
    if dist.get_rank() == 1:
        _fail()
    return DDP(nn.Linear(4, 4))


def nan_on_one():
    model = nn.Sequential(nn.Linear(4, 4), Doing(lambda x: x / (1 - dist.get_rank())))
    return DDP(model), torch.randn(2, 4)


def mixes_on_one():
    mix = Doing(lambda x: x + dist.get_rank() * x.mean(0))
    return DDP(nn.Sequential(nn.Linear(4, 4), mix)), torch.randn(3, 4)


def sleeps():
    return on_rank(0, lambda: time.sleep(600))


def all_receive():
    return around(lambda x: dist.recv(torch.ones(1), 1 - dist.get_rank()))


# Checkpoints


def saves(folder):
    """A sharded model, with values that no other model here starts from."""
    torch.manual_seed(123)
    model = uneven()
    dcp.save({"model": get_model_state_dict(model), "step": 7}, checkpoint_id=folder)
    return model


def plain_for_checkpoint():
    return TinyLM(**UNEVEN)


def parallel_for_checkpoint():
    return tensor_parallel(**UNEVEN)


def ddp_for_checkpoint():
    return ddp(**UNEVEN)
