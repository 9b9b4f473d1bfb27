"""Ten times the calls and tensors, in every command and format.

Imports would hide a bad curve, so each command runs in a process that has already run it once.

python -m benchmarks.scaling
"""

import gc
import os
import statistics
import tempfile
import time
import tracemalloc
from contextlib import chdir, redirect_stderr, redirect_stdout
from itertools import pairwise

import torch
from torch import nn

from modinspect.cli import main as modinspect
from modinspect.render import RENDERERS

SIZES = (200, 2000)


def layers(count):
    """Neighbours differ in width, so that nothing folds."""
    widths = [2 + n % 19 for n in range(count + 1)]
    return nn.Sequential(*[nn.Linear(a, b) for a, b in pairwise(widths)]), torch.ones(2, 2)


def commands(count, folder):
    code = ["benchmarks.scaling:layers", "--init", f"count={count}"]
    first, second = f"{folder}/a{count}.pt", f"{folder}/b{count}.pt"
    torch.save(layers(count)[0].state_dict(), first)
    torch.save(layers(count)[0].state_dict(), second)
    targets = {"params": [first], "diff": [first, second, "--values"]}
    found = {
        f"{command} --format {format}": [command, *targets.get(command, code), "--format", format]
        for command, formats in RENDERERS.items()
        if command != "run"
        for format in formats
    }
    return found | {
        "trace --ops --cost": ["trace", *code, "--ops", "--cost"],
        "params --tree --stats": ["params", first, "--tree", "--stats"],
        "lint --static": ["lint", first, "--static"],
        "snapshot": ["snapshot", *code, "-o", f"{folder}/snapshot{count}.json"],
    }


def seconds(arguments):
    gc.collect()
    start = time.process_time()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            modinspect(arguments)
        except SystemExit as exit:
            if exit.code not in (None, 0, 1):
                raise RuntimeError(f"{arguments} failed") from exit
    return time.process_time() - start


def peak_bytes(arguments):
    """Python's own allocations, which is where a report lives."""
    tracemalloc.start()
    seconds(arguments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def configured_files(count):
    """The seconds of `lint --static` on a project whose config lists this many files."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for number in range(count):
            torch.save(nn.Linear(4, 4).state_dict(), f"{number}.pt")
        with open("pyproject.toml", "w") as config:
            print(f"[tool.modinspect]\nmodels = {[f'{n}.pt' for n in range(count)]}", file=config)
        return statistics.median(seconds(["lint", "--static"]) for _ in range(5))


def main():
    growth = configured_files(1000) / configured_files(100)
    print(f"lint --static, from 100 configured files to 1,000: {growth:.1f}x the time")
    with tempfile.TemporaryDirectory() as folder:
        small, large = (commands(count, folder) for count in SIZES)
        print(f"From {SIZES[0]:,} layers to {SIZES[1]:,}:{'time':>12}{'memory':>9}")
        for name in small:
            few = min(seconds(small[name]) for _ in range(3))
            many = min(seconds(large[name]) for _ in range(2))
            memory = peak_bytes(large[name]) / peak_bytes(small[name])
            print(f"  {name:28}{many / few:6.1f}x{memory:8.1f}x", flush=True)


if __name__ == "__main__":
    main()
