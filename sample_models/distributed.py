"""TinyLM on several ranks.

torchrun --nproc-per-node 2 -m modinspect trace sample_models/distributed.py:fsdp
modinspect trace sample_models/distributed.py:fsdp --fake --world-size 8
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from sample_models.tiny_lm import TinyLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MLP_PLAN = {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()}


def ddp(**sizes):
    if not dist.is_initialized():
        dist.init_process_group()
    return DistributedDataParallel(TinyLM(**sizes).to(DEVICE))


def fsdp(**sizes):
    model = TinyLM(**sizes)
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)


def tensor_parallel(**sizes):
    model = TinyLM(**sizes).to(DEVICE)
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for layer in model.layers:
        parallelize_module(layer, mesh, MLP_PLAN)
    return model


class Lopsided(nn.Module):
    """Rank 1 runs a layer that the others skip."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.extra = nn.Linear(4, 8)
        self.last = nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        if dist.get_rank() == 1:
            x = x + self.extra(x).sum(-1, keepdim=True)
        return self.last(x)


def deadlock():
    """Training this would hang: the ranks gather different layers."""
    model = Lopsided()
    for layer in model.children():
        fully_shard(layer)
    return fully_shard(model)


def llama_70b():
    """Only for a plan: --fake --world-size 512. Needs transformers."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)
