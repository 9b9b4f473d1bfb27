"""What lint costs: against a trace of the same model, and in memory on a file of 1.2 GB.

python -m benchmarks.linting
"""

import os
import tempfile

from benchmarks.processes import run

# In a process of its own, since a child's peak memory starts from its parent's.
WRITE = """
import sys, torch, safetensors.torch
state = {f"{n}.weight": torch.randn(8192, 8192, dtype=torch.bfloat16) for n in range(8)}
state["copy.weight"] = state["0.weight"].clone()
safetensors.torch.save_file(state, sys.argv[1])
"""


def against_trace():
    from benchmarks.scaling import seconds

    target = ["benchmarks.scaling:layers", "--init", "count=1000"]
    trace, lint = (min(seconds([name, *target]) for _ in range(3)) for name in ("trace", "lint"))
    print(f"1,000 layers: lint takes {lint:.2f} s, {lint / trace:.1f}x a trace")


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.safetensors"
        run("-c", WRITE, file)
        seconds, megabytes = run("-m", "modinspect", "lint", "--static", file)
        size = os.path.getsize(file) / 1e9
        print(f"lint --static on {size:.1f} GB: {seconds:.1f} s, peak {megabytes:.0f} MB")
    against_trace()


if __name__ == "__main__":
    main()
