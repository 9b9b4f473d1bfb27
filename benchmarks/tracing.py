"""A trace against a plain forward and backward pass, beside the peers, interleaved in one run.

Times are CPU time on one thread.

python -m benchmarks.tracing
"""

import statistics
import subprocess
import sys
import time
import warnings

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import modinspect
from sample_models import pretrained, resnet


def small_layers():
    return nn.Sequential(*[nn.Linear(8, 8) for _ in range(1000)]), torch.randn(2, 8)


WORKLOADS = {
    "resnet18, 1x3x224x224": lambda: (resnet.resnet18(), torch.randn(1, 3, 224, 224)),
    "distilgpt2, 32 tokens": lambda: (pretrained.distilgpt2()[0], torch.arange(32)[None]),
    "1,000 x Linear(8, 8)": small_layers,
}


def plain(model, x):
    output = model(x)
    output = getattr(output, "logits", output)
    (output * torch.randn_like(output)).sum().backward()
    model.zero_grad()


def under(context):
    def run(model, x):
        with context():
            plain(model, x)

    return run


def forward_summary(model, x):
    import torchinfo

    torchinfo.summary(model, input_data=x, verbose=0, depth=99)


def torchlens_trace(model, x):
    import torchlens

    log = torchlens.trace(model, x, capture=torchlens.options.CaptureOptions(backward_ready=True))
    output = log[log.output_layers[0]].out
    log.log_backward((output * torch.randn_like(output)).sum())
    log.cleanup()
    model.zero_grad()


CONTENDERS = {
    "modinspect.trace": modinspect.trace,
    "modinspect.ModuleTracker": under(modinspect.ModuleTracker),
    "torch's ModuleTracker": under(ModuleTracker),
    "modinspect.trace(cost=True)": lambda model, x: modinspect.trace(model, x, cost=True),
    "modinspect.trace(stats=True)": lambda model, x: modinspect.trace(model, x, stats=True),
    "torch's FlopCounterMode": under(lambda: FlopCounterMode(display=False)),
    "torchinfo (forward only)": forward_summary,
}


def timed(run, *arguments):
    start = time.process_time()
    run(*arguments)
    return time.process_time() - start


def against_plain(workload, rounds=9):
    """The seconds of a plain step, and each contender's median ratio to the step before it."""
    model, x = WORKLOADS[workload]()
    plains, ratios = [], {}
    for name, run in CONTENDERS.items():
        pairs = [(timed(plain, model, x), timed(run, model, x)) for _ in range(rounds + 1)][1:]
        plains += [before for before, _ in pairs]
        ratios[name] = statistics.median(after / before for before, after in pairs)
    return statistics.median(plains), ratios


def torchlens_against_plain(workload):
    """torchlens patches torch, so the plain steps come before it is imported."""
    warnings.simplefilter("ignore")
    model, x = WORKLOADS[workload]()
    before = statistics.median(timed(plain, model, x) for _ in range(7))
    return min(timed(torchlens_trace, model, x) for _ in range(2)) / before


def main():
    warnings.simplefilter("ignore")
    for workload in WORKLOADS:
        seconds, ratios = against_plain(workload)
        alone = [sys.executable, "-m", "benchmarks.tracing", workload]
        ratios["torchlens"] = float(subprocess.check_output(alone).split()[-1])
        print(f"{workload}: a plain step takes {seconds * 1000:.0f} ms")
        for name, ratio in ratios.items():
            print(f"  {name:30}{ratio:8.2f}x")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        print(torchlens_against_plain(sys.argv[1]))
    else:
        main()
