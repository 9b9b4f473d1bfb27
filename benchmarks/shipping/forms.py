"""Ways to make a model smaller. Each changes the model that it is given, and returns the result."""

from pathlib import Path

import bitsandbytes
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torch.ao import quantization
from torchao import quantization as ao
from transformers.modeling_outputs import BaseModelOutput

from benchmarks.shipping.models import Vision
from modinspect.runtime.equivalence.onnx_model import load_onnx


def _inner_layers(model, part=""):
    """Without the head, which libraries leave as it is."""
    linear = (name for name, module in model.named_modules() if type(module) is nn.Linear)
    return [name for name in linear if part in name and name not in ("lm_head", "proj_out")]


def dynamic(model):
    return quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def dynamic_per_channel(part):
    def form(model):
        config = quantization.per_channel_dynamic_qconfig
        layers = dict.fromkeys(_inner_layers(model, part), config)
        return quantization.quantize_dynamic(model, layers, inplace=True)

    return form


def torchao(config):
    def form(model):
        layers = _inner_layers(model)
        ao.quantize_(model, config, lambda _, name: name in layers)
        return model

    return form


def nf4(model):
    for name in _inner_layers(model):
        old = model.get_submodule(name)
        sizes = old.in_features, old.out_features
        new = bitsandbytes.nn.Linear4bit(*sizes, old.bias is not None, quant_type="nf4")
        new.load_state_dict(old.state_dict())
        model.set_submodule(name, new.to("cpu").eval())
    return model


def static(scale=1.0, bits=8):
    """Each convolution, calibrated on the photographs times `scale`."""

    def form(model):
        ends = {"quant_min": -(2 ** (bits - 1)), "quant_max": 2 ** (bits - 1) - 1}
        config = quantization.QConfig(
            quantization.HistogramObserver.with_args(reduce_range=True),
            quantization.default_per_channel_weight_observer.with_args(**ends),
        )
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Conv2d):
                model.set_submodule(name, wrapped := quantization.QuantWrapper(module))
                wrapped.qconfig = config
        quantization.prepare(model.eval(), inplace=True)(Vision().images()[::2] * scale)
        return quantization.convert(model, inplace=True)

    return form


class PublishedOnnx(nn.Module):
    """The int8 file that is published for all-MiniLM-L6-v2."""

    def __init__(self, model):
        super().__init__()
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
        self.onnx = load_onnx(Path(path)).module
        self.signs_of_precision = self.onnx.signs_of_precision

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return BaseModelOutput(**self.onnx(input_ids, mask, torch.zeros_like(input_ids))[0])


CASTS = {"float16": nn.Module.half, "bfloat16": nn.Module.bfloat16}
FOR_TRANSFORMERS = {
    "torchao int8 weights": torchao(ao.Int8WeightOnlyConfig()),
    "torchao float8 weights": torchao(ao.Float8WeightOnlyConfig()),
    "dynamic int8, attention": dynamic_per_channel("att"),
    "dynamic int8, all": dynamic,
    "bitsandbytes nf4": nf4,
    "torchao int4 weights": torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "torchao int4, by row": torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0))),
    "torchao int2 weights": torchao(ao.IntxWeightOnlyConfig(torch.int2, ao.PerGroup(32))),
}
FOR_CONVOLUTIONS = {
    "static int8": static(),
    "static int8, 4-bit weights": static(bits=4),
    "static int8, calibrated twice too wide": static(scale=2),
    "static int8, calibrated on 0 to 255": static(scale=58),
    "static int8, calibrated too narrow": static(scale=0.1),
}
