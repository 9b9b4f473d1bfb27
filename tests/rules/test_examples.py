"""Each rule's example: the wrong code gives that rule's finding, and the right code gives none.

A block runs in an empty folder, as `example.py`, with `torch`, `nn` and `F` imported.

- If it has comments that are commands, they run in order, and the last one's report is judged.
- If not, and it calls `backward`, it is a training loop, and runs under `modinspect.watch`.
- If not, its `model`, or else `Net()`, is linted, with its `x` as the input if it has one.
"""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import modinspect
from modinspect.rules import RULES

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"
COMMAND = re.compile(r"^# (?:torchrun (.*) -m )?modinspect (.*)$", re.MULTILINE)


@pytest.fixture
def findings_of(cli, process, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(torchrun, arguments):
        if not torchrun:
            return cli(*arguments)
        launcher = ("-m", "torch.distributed.run", "--standalone", *torchrun.split())
        path = {"PYTHONPATH": str(samples.parent)}
        return process(*arguments, cwd=tmp_path, env=path, python=launcher)

    def run(code):
        Path("example.py").write_text(IMPORTS + code)
        torch.manual_seed(0)
        if commands := [(t, shlex.split(typed)) for t, typed in COMMAND.findall(code)]:
            *earlier, (torchrun, (verb, *arguments)) = commands
            if verb != "run" and not torchrun:
                runpy.run_path("example.py")
            for each in earlier:
                assert command(*each).code == 0
            result = command(torchrun, [verb, "--format", "json", *arguments])
            assert result.code in (0, 1), result.err
            report = result.out
        elif ".backward(" in code:
            with modinspect.watch() as seen:
                runpy.run_path("example.py")
            report = seen.report.to_json()
        else:
            names = runpy.run_path("example.py")
            model = names["model"] if "model" in names else names["Net"]()
            report = modinspect.lint(model, names.get("x", ())).to_json()
        models = json.loads(report)["models"]
        assert models and not any(model["error"] for model in models)
        return [finding for model in models for finding in model["findings"]]

    yield run
    sys.modules.pop("example", None)


@pytest.mark.parametrize("name", RULES)
def test_the_wrong_code_breaks_the_rule(name, findings_of):
    assert name in [finding["rule"] for finding in findings_of(RULES[name].example.wrong)]


@pytest.mark.parametrize("name", RULES)
def test_the_right_code_is_clean(name, findings_of):
    assert findings_of(RULES[name].example.right) == []


def test_the_command_shows_the_example_with_its_lines_kept(cli):
    shown = cli("rule", "repeated-layer").out
    assert "Wrong:\n\n    model = nn.Sequential(*[nn.Linear(8, 8)] * 3)\n\nRight:\n" in shown
