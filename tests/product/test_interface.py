"""What programs rely on. Add to these lists freely; taking anything away breaks a promise."""

import inspect
import json
import pickle
import subprocess
import sys

import jsonschema
import pytest
import torch
import typer

import modinspect
from modinspect.cli.app import build_app
from modinspect.render import RENDERERS
from modinspect.report.schema import schema_text
from modinspect.settings.options import Options
from tests.conftest import ROOT

LOADING = "--model --init --key --import --trust --fake --device"
RUNNING = "--input --value --input-file --mode --method --seed"
RANKS, SHOWING = "--world-size --timeout", "--depth --filter --all"
OUTPUT = "--output -o --verbose -v"
BACKWARD = "--backward --no-backward"
JUDGING = "--select --ignore --fail-on --strict --causal"
FLAGS = {
    "trace": f"{LOADING} {RUNNING} {BACKWARD} --ops --cost --time {RANKS} {SHOWING} --format "
    "--stats --dtype --autocast --optimizer --fit --names",
    "params": f"--dedupe --tree --sort --stats --load {LOADING} {RANKS} {SHOWING} --format",
    "lint": f"--static {JUDGING} --baseline {LOADING} {RUNNING} {RANKS} --all --format "
    "--jobs --dtype --autocast",
    "run": f"--steps --epochs --save-batch -m --timeout {JUDGING} --stats {SHOWING} "
    "--names --format",
    "convert": "--model --init --key --rename --drop --transpose --dtype --dry-run --force",
    "snapshot": f"--static {LOADING} {RUNNING} {BACKWARD}",
    "diff": f"--values --init --key --fake --device {RUNNING} {BACKWARD} --all --format "
    "--outputs --atol --rtol --as --model-a --model-b --key-a --key-b --init-a --init-b",
    "graph": f"{BACKWARD} --pass {LOADING} {RUNNING} --filter --format",
    "rule": "",
}
FORMATS = {
    "trace": "text json html perfetto",
    "params": "text json csv markdown html",
    "lint": "text json concise github sarif junit markdown html",
    "run": "text json concise github sarif junit markdown html",
    "diff": "text json html markdown",
    "graph": "text json python dot",
}
CALLS = ["target", "args", "kwargs", "options"]
API = {
    "trace": CALLS,
    "lint": CALLS,
    "graph": CALLS,
    "assert_clean": CALLS,
    "diff": ["a", "b", *CALLS[1:]],
    "assert_same": ["a", "b", *CALLS[1:]],
    "params": ["target", "load", "stats", "options"],
    "watch": ["steps", "options"],
    "watch_graph": ["gm"],
    "ModuleTracker": [],
    "unique_state_dict": ["module", "keep_vars"],
}
KEYWORDS = """model init key imports trust fake device world_size timeout input value input_file
    mode method backward seed ops cost time stats dtype autocast optimizer fit causal"""
MODEL = "sample_models.tiny_lm:TinyLM"


@pytest.mark.parametrize("command", FLAGS)
def test_help_has_every_option_and_an_example(cli, command):
    result = cli(command, "--help")
    options, _, examples = result.out.partition("Examples:")
    assert result.code == 0 and f"modinspect {command}" in examples
    assert set(FLAGS[command].split()) <= set(options.replace(",", " ").split())


def test_command_line_options():
    commands = typer.main.get_command(build_app()).commands
    found = {
        name: {f for p in command.params for f in (*p.opts, *p.secondary_opts) if f[0] == "-"}
        for name, command in commands.items()
    }
    for name, flags in FLAGS.items():
        assert found[name] >= set(f"{flags} {OUTPUT}".split())
    for name, formats in FORMATS.items():
        assert RENDERERS[name].keys() >= set(formats.split())


def test_python_api():
    assert set(modinspect.__all__) == {*API, "InspectError"}
    assert {n: list(inspect.signature(getattr(modinspect, n)).parameters) for n in API} == API
    assert set(Options.__struct_fields__) >= set(KEYWORDS.split())
    with pytest.raises(TypeError, match="did you mean 'mode'"):
        modinspect.trace(MODEL, mdoe="eval")


def test_the_api_reads_a_file_without_torch(samples):
    script = "import sys, modinspect; report = modinspect.params(sys.argv[1]); "
    script += "print(report.totals.unique, 'torch' in sys.modules)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, samples / "model.pt"], text=True
    )
    assert printed == "1360 False\n"


def test_a_pickled_report_shows_itself_in_a_fresh_process(samples):
    report = modinspect.params(samples / "model.pt")
    script = """
import io, pickle, sys, rich
report = pickle.load(sys.stdin.buffer)
assert "modinspect.render" not in sys.modules
rich.print(report, file=(seen := io.StringIO()))
shown = seen.getvalue(), str(report), report.to_json(), report._repr_html_()
pickle.dump(shown, sys.stdout.buffer)
"""
    shown = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(report))
    in_rich, *others = pickle.loads(shown)
    assert "1,360" in in_rich and others == [str(report), report.to_json(), report._repr_html_()]


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs/schema.json").read_text()) == json.loads(schema_text())


@pytest.mark.parametrize(
    "arguments",
    [
        ["trace", MODEL, "--ops", "--cost", "--time"],
        ["trace", MODEL, "--input", "2x3:float32"],
        ["trace", "missing.pt"],
        ["params", "sample_models/model.pt", "--tree", "--stats"],
        ["lint", "sample_models.tracking:DiscardsOne"],
        ["graph", MODEL, "--backward"],
        ["diff", MODEL, "sample_models.tracking:Twice", "--values"],
    ],
    ids=" ".join,
)
def test_reports_fit_the_published_schema(cli, arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    schema = json.loads((ROOT / "docs/schema.json").read_text())
    report = cli(*arguments, "--format", "json").json
    jsonschema.validate(report, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report | {"schema": "one"}, schema)


def test_json_holds_any_name():
    model = torch.nn.ModuleDict({"\ud800é\x1b": torch.nn.Linear(1, 1)})
    (listed,) = json.loads(modinspect.params(model).to_json().encode())["models"]
    assert listed["tensors"][0]["name"] == "\ud800é\x1b.weight"


def test_the_api_and_the_command_give_the_same_json(cli):
    assert modinspect.trace(MODEL).to_json() == cli("trace", MODEL, "--format", "json").out
