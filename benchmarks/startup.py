"""Whole processes on a small file, against the imports that they cannot avoid.

python -m benchmarks.startup
"""

from benchmarks.processes import interleaved

SMALL = "sample_models/model.pt"
COMPARISONS = {
    "import torch": [["trace", SMALL]],
    "import typer, rich.table": [["--help"], ["params", SMALL]],
}


def main():
    for baseline, commands in COMPARISONS.items():
        ours = [["-m", "modinspect", *command] for command in commands]
        (floor, _), *results = interleaved([["-c", baseline], *ours], rounds=11)
        print(f"python -c '{baseline}' takes {floor * 1000:.0f} ms")
        for command, (seconds, _) in zip(commands, results, strict=True):
            print(f"  modinspect {' '.join(command):32}{seconds / floor:6.2f}x")


if __name__ == "__main__":
    main()
