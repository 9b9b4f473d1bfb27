"""Function targets for published models: modinspect trace sample_models/pretrained.py:distilgpt2"""

import torch
from transformers import AutoModelForCausalLM


def distilgpt2():
    tokens = torch.arange(32)[None]
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, {"input_ids": tokens, "labels": tokens}
