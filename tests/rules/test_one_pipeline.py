"""`lint` and `run` differ only in their driver, and a fault of ours is never the model's."""

import re
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from modinspect.rules import RULES
from modinspect.rules.facts import Facts
from modinspect.runtime import collectors
from modinspect.runtime.events import Ended
from modinspect.runtime.events.bus import Bus
from modinspect.runtime.probes.dataflow import Dataflow

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"
# `lint` takes `subject`, and `run` trains it.
BOTH = """

def subject():
    torch.manual_seed(0)
    made = globals().get("model") or Net()
    given = globals().get("x", torch.randn(4, next(made.parameters(), torch.ones(8)).shape[-1]))
    return made, given if isinstance(given, tuple) else (given,)

if __name__ == "__main__":
    from contextlib import suppress
    made, given = subject()
    with suppress(RecursionError):
        made.train()
    optimizer = torch.optim.SGD(made.parameters(), lr=1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        output = made(*given)
        output = output[0] if isinstance(output, tuple) else output
        (output.float() - 1).square().mean().backward()
        optimizer.step()
"""
TWO_LAYERS = """
class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.b({})
"""
CUTS = [
    "NoGradient.apply(self.a(x))",
    "x + torch.zeros_like(self.a.bias)",
    "torch.distributions.Normal(self.a(x), 1.0).sample()",
    "self.a(x).data",
    "torch.autograd.Variable(self.a(x))",
    "self.a(x).detach().requires_grad_()",
    "torch.tensor(self.a(x).tolist())",
    "torch.from_numpy(self.a(x).detach().numpy())",
    "self.a(x).long().float()",
    "(self.a(x) > 0).float()",
    "F.one_hot(self.a(x).argmax(1), 4).float()",
    "x * torch.tensor(self.a(x).sum().item())",
    "x.gather(1, self.a(x).sort(1).indices)",
    "[self.a(x), x][1]",
    "torch.no_grad()(self.a)(x)",
    "torch.utils.checkpoint.checkpoint(self.a, x, use_reentrant=True)",
    "x.type_as(self.a.weight)",
    "torch.jit.trace(torch.sin, x)(self.b(self.a(x).detach()))",
]
OF_MODELS = [
    name
    for name, rule in RULES.items()
    if ".model." in rule.check.__module__ and not re.search("(?m)^[-+ ] # ", rule.example.diff)
]
SOUND = "model = nn.Sequential(*[nn.Linear(8, 8)] * 2, nn.BatchNorm1d(8), nn.Dropout())"


@pytest.fixture
def both(cli, project):
    def write(code):
        Path("example.py").write_text(f"{IMPORTS}torch.manual_seed(0)\n{code}{BOTH}")
        sys.modules.pop("example", None)
        return {
            "lint": lambda: cli("lint", "--format", "json", "example.py:subject"),
            "run": lambda: cli("run", "--format", "json", "--steps", 8, "example.py"),
        }

    yield write
    sys.modules.pop("example", None)


def diagnosis(result):
    """What only a loop can show is left out."""
    found = (f for f in result.model["findings"] if not RULES[f["rule"]].in_loop)
    return [(f["rule"], f["severity"], f["subjects"], f["message"]) for f in found]


@pytest.mark.parametrize("kind", ["wrong", "right"])
@pytest.mark.parametrize("name", OF_MODELS)
def test_an_example_gets_one_diagnosis(both, name, kind):
    linted, ran = (diagnosis(go()) for go in both(getattr(RULES[name].example, kind)).values())
    assert (name in [rule for rule, *_ in linted]) == (kind == "wrong")
    if name in ("sometimes-unused", "gradient-accumulated-twice"):
        # They harm only under DDP, and `run` sees that this script has none.
        linted = [(rule, "note", *rest) for rule, _, *rest in linted]
    assert ran == linted


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("expression", CUTS)
def test_a_cut_gets_one_diagnosis(both, expression):
    commands = both("import torch.utils.checkpoint" + TWO_LAYERS.format(expression))
    linted, ran = (diagnosis(go()) for go in commands.values())
    assert linted[0][1:3] == ("error", ["a.weight", "a.bias"])
    assert ran == linted


def test_a_copy_is_known_by_its_first_values(both):
    code = TWO_LAYERS.format("x) - self.a(x).detach(").replace(
        "    def forward(self, x)",
        "        self.a.load_state_dict(self.b.state_dict())\n\n    def forward(self, x)",
    )
    linted, ran = (diagnosis(go()) for go in both(code).values())
    assert [each[:2] for each in linted] == [("detached-parameter", "note")]
    assert ran == linted


def test_every_need_has_a_collector():
    given = {*collectors.OF_STEPS, *collectors.OF_LOOP, Facts}
    examined = {"unregistered-module", "unregistered-parameter", "module-cycle"}  # need no run
    assert all(given >= set(r.needs.values()) for r in RULES.values() if r.name not in examined)


def assert_is_our_failure(result, rules):
    assert result.code == 2
    assert "modinspect failed" in result.err and "ZeroDivisionError" in result.err
    failed = {s["rule"] for s in result.model["skipped"] if "modinspect failed" in s["reason"]}
    assert failed >= set(rules)
    assert "repeated-layer" in {*failed, *(each["rule"] for each in result.model["findings"])}


def broken(*_, **__):
    return 1 / 0


@pytest.mark.parametrize("name", RULES)
def test_a_rule_that_raises(both, monkeypatch, name):
    monkeypatch.setitem(RULES, name, replace(RULES[name], check=broken, needs={}))
    assert_is_our_failure(both(SOUND)["lint"](), [name])


SOURCES = [("lint", need) for need in collectors.OF_STEPS]
NEEDS = {need for rule in RULES.values() for need in rule.needs.values()}
SOURCES += [("run", source.gives) for source in collectors.of_loop(NEEDS, again=True)]


@pytest.mark.parametrize(("command", "need"), SOURCES, ids=lambda each: str(each)[-24:])
def test_a_collector_that_raises(both, monkeypatch, command, need):
    """In an event's handler if it has one, and otherwise as it gives its fact."""
    table = collectors.OF_STEPS if command == "lint" else collectors.OF_LOOP
    source, add = table[need], Bus.add
    kinds = [source.collector] if command == "lint" else source.takes
    kind = next((each for each in kinds if hasattr(each, "guarded")), None)

    def adding(bus, wanted):
        collector = add(bus, wanted)
        if wanted is kind:
            bus.handlers[Ended].append(collector.guarded(broken))
        return collector

    if kind:
        monkeypatch.setattr(Bus, "add", adding)
    else:
        monkeypatch.setitem(table, need, source._replace(make=broken))
    needing = [r for r in RULES.values() if need in r.needs.values()]
    needing = [r.name for r in needing if command == "run" or not r.in_loop]
    assert_is_our_failure(both(SOUND)[command](), needing[:1])


def test_a_crash_in_the_data_flow_keeps_what_does_not_need_it(both, monkeypatch):
    monkeypatch.setattr(Dataflow, "_add", broken)
    result = both(SOUND + "\nmodel[2].requires_grad_(False)")["lint"]()
    assert_is_our_failure(result, ["unused-parameter", "random-in-eval"])
    assert "frozen-norm-moves" in [rule for rule, *_ in diagnosis(result)]


def test_only_the_collectors_that_are_needed_run(cli, both, monkeypatch):
    added, add = set(), Bus.add
    monkeypatch.setattr(Bus, "add", lambda bus, kind: added.add(kind.__name__) or add(bus, kind))
    both(SOUND)
    assert cli("run", "--select", "graph-retained", "example.py").code == 0
    assert "Retention" in added and added.isdisjoint({"FunctionFlow", "LoopPaths", "Updates"})


@pytest.mark.parametrize(("cut", "rules"), [("", []), (".detach()", ["detached-parameter"])])
def test_a_model_that_fails_only_while_we_watch_is_checked(cli, both, cut, rules):
    code = "class Tagged(torch.Tensor): __new__ = lambda cls, x: torch.Tensor.__new__(cls, x)\n"
    result = both(code + TWO_LAYERS.format(f"Tagged(self.a(x){cut} + x)"))["lint"]()
    assert (result.model["error"], [rule for rule, *_ in diagnosis(result)]) == (None, rules)
    assert any("while modinspect watches" in skip["reason"] for skip in result.model["skipped"])
    counted = cli("trace", "--cost", "example.py:subject")
    assert (counted.code, "The model runs, but" in counted.err) == (2, True)


@pytest.mark.parametrize("kind", ["Normal(self.a(x), 1.0)", "Laplace(self.a(x), 1.0)"])
def test_a_sample_is_not_blamed_on_a_no_grad_block(both, kind):
    for go in both(TWO_LAYERS.format(f"torch.distributions.{kind}.sample()")).values():
        (cut,) = (each for each in go().model["findings"] if each["severity"] == "error")
        assert "sample()" in cut["message"] and "rsample()" in cut["fix"]
        assert "no_grad" not in cut["message"] + cut["fix"]
