"""What `--help` shows: each command in a line, its options in groups, and two examples."""

from typing import Any

from typer.core import TyperCommand

# command -> its line in the list of commands, then its examples
COMMANDS = {
    "trace": (
        "Run a model, and show its calls and shared tensors.",
        "modinspect trace model.pt",
        "modinspect trace net.py:Net --input 8x3x224x224 --stats",
    ),
    "params": (
        "List the tensors of a file or a model.",
        "modinspect params model.safetensors --dedupe",
        "modinspect params hf:google-bert/bert-base-uncased --tree",
    ),
    "lint": (
        "Find faults in a model or its weights.",
        "modinspect lint net.py:Net --strict",
        "modinspect lint --static checkpoints/*.pt --format github",
    ),
    "run": (
        "Watch a training script, and find faults in its loop.",
        "modinspect run train.py --config tiny.yaml",
        "modinspect run --steps 20 -m package.train",
    ),
    "diff": (
        "Show where two models differ.",
        "modinspect diff --values before.pt after.pt",
        "modinspect diff --outputs reference.py:build port.py:build",
    ),
    "snapshot": (
        "Write a baseline for lint to compare with.",
        "modinspect snapshot net.py:Net -o net.snapshot.json",
        "modinspect snapshot --static model.pt -o model.snapshot.json",
    ),
    "convert": (
        "Write a repaired or converted checkpoint.",
        "modinspect convert last.ckpt -o model.safetensors",
        "modinspect convert old.pth --model net.py:Net -o new.pt --dry-run",
    ),
    "graph": (
        "Show a model as one flat graph of operators.",
        "modinspect graph net.py:Net --backward",
        "modinspect graph net.py:Net --pass passes.py:fuse",
    ),
    "rule": (
        "List the lint rules, or explain one.",
        "modinspect rule",
        "modinspect rule broken-tie",
    ),
}

# An option that is in no group is the command's own, and comes first.
_GROUPS = {
    "Choosing rules": "--select --ignore --fail-on --strict --baseline --causal",
    "Loading the model": "--model --init --key --import --trust --fake --device",
    "Loading one side": "--model-a --model-b --key-a --key-b --init-a --init-b",
    "Running it": "--input --value --input-file --mode --method --seed --backward --autocast",
    "Measuring": "--ops --cost --time --optimizer --fit --checkpointing",
    "Processes": "--jobs --timeout --world-size",
    "Output": "--depth --filter --all --names --format --output --verbose --help",
}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        groups |= {title: [] for title in _GROUPS}
        title_of = {flag: title for title, flags in _GROUPS.items() for flag in flags.split()}
        if "--autocast" in (flag for parameter in self.params for flag in parameter.opts):
            title_of |= {"--dtype": "Running it", "--stats": "Measuring"}
        for parameter in self.get_params(ctx):
            own = "Arguments" if parameter.param_type_name == "argument" else "Options"
            title = next((title_of[flag] for flag in parameter.opts if flag in title_of), own)
            if record := parameter.get_help_record(ctx):
                groups[title].append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
        with formatter.section("Examples"):
            for example in COMMANDS[str(self.name)][1:]:
                formatter.write(f"  {example}\n")
