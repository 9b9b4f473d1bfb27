"""A full lint against one plain training step: CPU time and the peak of tensor memory.

python -m benchmarks.lint_cost
"""

import gc
import time

import torch
from torch import nn
from torch.profiler import profile

import modinspect

ROUNDS = 3


def distilgpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = torch.randint(50_257, (2, 128))
    return GPT2LMHeadModel(GPT2Config(n_layer=6)), {"input_ids": ids, "labels": ids}


def distilgpt2_with_padding():
    model, inputs = distilgpt2()
    mask = torch.arange(128) < torch.tensor([[128], [100]])
    return model, inputs | {"attention_mask": mask.long()}


def convolutions():
    blocks = [(nn.Conv2d(n, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for n in (3, 32, 32)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*sum(blocks, ()), *head), {"input": torch.randn(16, 3, 64, 64)}


def convolutions_that_mix_samples():
    model, inputs = convolutions()
    return model.append(nn.Softmax(0)), inputs


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_bytes(work):
    """Of the tensors that the work allocates, by torch's own profiler."""
    gc.collect()
    with profile(profile_memory=True) as profiled:
        work()
    events = (e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]")
    now = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        now += event.nbytes()
        peak = max(peak, now)
    return peak


def measure(build):
    model, inputs = build()

    def step():
        output = model(**inputs)
        (output.loss if "labels" in inputs else output.square().mean()).backward()
        model.zero_grad()

    def lint():
        assert modinspect.lint(model, (), inputs).error is None

    step(), lint()
    ratios = sorted(cpu_seconds(lint) / cpu_seconds(step) for _ in range(ROUNDS))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    plain, linted = (weights + peak_bytes(work) for work in (step, lint))
    print(
        f"{build.__name__}: lint takes {ratios[0]:.1f} to {ratios[-1]:.1f} plain steps, "
        f"and {linted / plain:.2f}x a step's peak of {plain / 1e6:.0f} MB with the weights"
    )


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    measure(convolutions)
    measure(convolutions_that_mix_samples)
    measure(distilgpt2)
    measure(distilgpt2_with_padding)


if __name__ == "__main__":
    main()
