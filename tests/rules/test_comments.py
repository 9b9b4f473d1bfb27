"""`# modinspect: ignore[rule]`, on the line that a finding points at."""

import sys
from pathlib import Path

import pytest

CODE = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)  {layers}

    def forward(self, x):
        return self.head(self.body(x).detach())  {cut}

class Other(nn.Module):
    def forward(self, x):
        return x  # modinspect: ignore[batch-mixing]

if __name__ == "__main__":
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(torch.randn(8, 4)).sum().backward()  # modinspect: ignore[stale-gradient]
        optimizer.step()
"""
DETACHED, STALE = "detached-parameter", "stale-suppression"


@pytest.fixture(params=["lint", "run"])
def found(request, cli, project):
    def check(*options, layers="", cut=""):
        Path("commented.py").write_text(CODE.format(layers=layers, cut=cut))
        target = "commented.py" + ":Net" * (request.param == "lint")
        result = cli(request.param, "--format", "json", *options, target)
        return [
            (f["rule"], f["line"] if f["rule"] == STALE else 0) for f in result.model["findings"]
        ]

    yield check
    sys.modules.pop("commented", None)


@pytest.mark.parametrize("line", ["layers", "cut"])
def test_the_line_of_either_command_silences_both(found, line):
    assert found(**{line: "# noqa  # modinspect: ignore[detached_parameter]"}) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [(DETACHED, 0)]),
        ("; '# modinspect: ignore[detached-parameter]'", [(DETACHED, 0)]),
        ("# modinspect: ignore[detached-parameter, unused-parameter]", [(STALE, 7)]),
        ("# modinspect: ignore[unused-parameter, stale-suppression]", [(DETACHED, 0)]),
        ("# modinspect: ignore[detached-paramter]", [(DETACHED, 0), (STALE, 7)]),
        ("# modinspect: ignore", [(DETACHED, 0), (STALE, 7)]),
    ],
)
def test_one_that_silences_nothing_is_reported(found, text, expected):
    assert found(layers=text) == expected


def test_one_for_a_rule_that_did_not_run_is_left_alone(found):
    comment = "# modinspect: ignore[detached-parameter]"
    assert found("--select", "repeated-layer", layers=comment) == []
