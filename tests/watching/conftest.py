import json
import textwrap

import pytest

HEAD = """\
import copy, sys
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.body(x))

def mlp(*sizes):
    pairs = zip(sizes, sizes[1:])
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), nn.Tanh())][:-1])

def batches(count=200):
    return ((torch.randn(8, 8), torch.randint(4, (8,))) for _ in range(count))

"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Write train.py in an empty current folder. `Net`, `mlp` and `batches` are given."""
    monkeypatch.chdir(tmp_path)

    def write(code):
        path = tmp_path / "train.py"
        path.write_text(HEAD + textwrap.dedent(code))
        return path.name

    return write


@pytest.fixture
def run(cli, script):
    return lambda code, *options: cli("run", "--format", "json", *options, script(code))


@pytest.fixture
def findings():
    """Of a JSON report: each finding's rule and level, and whether its line is marked `# here`."""

    def found(out):
        def is_marked(finding):
            with open(finding["file"]) as source:
                return "# here" in source.readlines()[finding["line"] - 1]

        each = (finding for model in json.loads(out)["models"] for finding in model["findings"])
        return [(f["rule"], f["severity"], is_marked(f)) for f in each]

    return found
