"""`modinspect params` against `torch.load(mmap=True, weights_only=True)` and a sum.

Each is a whole process, and the files are in the page cache. Needs 2 GB of temporary space.

python benchmarks/reading.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 3
WRITE = """
import sys, torch
path, count, rows, columns = sys.argv[1], *map(int, sys.argv[2:])
torch.save({f"layers.{n // 4}.w{n % 4}": torch.ones(rows, columns) for n in range(count)}, path)
"""
LOAD = """
import sys, torch
state = torch.load(sys.argv[1], mmap=True, weights_only=True)
print(sum(tensor.numel() for tensor in state.values()))
"""
FILES = {
    "2 GB in 120 tensors": (120, 2048, 2048),
    "10,000 tensors": (10_000, 4, 4),
    "100,000 tensors": (100_000, 4, 4),
}


def measure(*arguments):
    """The least seconds and the most megabytes of several runs."""
    seconds, megabytes = [], []
    for _ in range(RUNS):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{arguments} failed")
        seconds.append(time.perf_counter() - start)
        megabytes.append(usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
    return min(seconds), max(megabytes)


def main():
    print(f"{'':22}{'modinspect':>18}{'torch.load':>18}{'faster':>9}")
    taken = []
    for name, layout in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.pt")
            subprocess.run([sys.executable, "-c", WRITE, path, *map(str, layout)], check=True)
            ours, theirs = measure("-m", "modinspect", "params", path), measure("-c", LOAD, path)
            print(f"{name:22}{show(ours)}{show(theirs)}{theirs[0] / ours[0]:8.1f}x")
            if not taken:
                stats = measure("-m", "modinspect", "params", path, "--stats")
                print(f"{'  with --stats':22}{show(stats)}")
            taken.append(ours[0])
    print(f"Ten times the tensors take {taken[2] / taken[1]:.1f} times as long.")


def show(measured):
    return "{:8.2f} s {:4.0f} MB".format(*measured)


if __name__ == "__main__":
    main()
