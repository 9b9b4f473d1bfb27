"""docs/rules.md, from the rules' own text. Rewrite it with `python -m modinspect.rules.manual`."""

from pathlib import Path
from textwrap import fill

from modinspect.rules import RULES

_INTRODUCTION = """\
<!-- Written by `python -m modinspect.rules.manual` from the rules' docstrings. -->
# Lint rules

`modinspect lint` checks every rule that the target can supply the facts for, and lists the others
as skipped, with the reason. `modinspect rule NAME` prints a rule's text. To choose rules or excuse
names, see the [config](config.md); for exit codes and formats, see [CI](ci.md).

{table}

## How lint runs a model

The rules marked "code" need a model that can be built: a class or function, TorchScript, a pickled
module, an exported program, a Hugging Face folder, or weights with `--model`. The others read a
file without torch, and are all that `--static` runs; of those, `storage-only-tie` and
`repeated-layer` need a file that records its modules, and `checkpoint-mismatch` needs the model
built. A file whose loading would run its own Python is only read, until `--import` or `--trust`
allows more.

- Gradient rules run in train mode, over several seeds and varied inputs. With a batch of one,
  BatchNorm stays in eval mode. `random-in-eval` and `batch-mixing` run in eval mode. The same
  model, inputs and `--seed` give the same findings.
- A model that fails to run gives exit code 2. If it fails only in train mode, and the inputs were
  guessed or `--mode eval` is given, the gradient rules are skipped instead.
- A traced or exported graph keeps the mode that it was saved in. If that may have been train mode,
  the two eval rules are skipped.
- `--fake` has no values, so it skips `non-finite-output` and `batch-mixing`, and the rules about
  weights unless there is a file to read them from.
- A rule with nothing to compare with, such as `over-budget` without a budget, is listed as skipped
  only if `--select` names it.
- One fault gives one finding: a NaN weight is not reported again as a NaN output.

An `ignore-names` glob is matched against a finding's subjects, and a module's name covers all that
is in it. A glob that excuses nothing gives the warning `stale-suppression`, once a run has checked
its rule on every configured model.
"""


def manual() -> str:
    rows = ["| Rule | Level | Needs | Finds |", "|---|---|---|---|"]
    rows += [
        f"| [`{r.name}`](#{r.name}) | {r.severity} | {'code' if r.needs else ''} | {r.summary} |"
        for r in RULES.values()
    ]
    parts = [_INTRODUCTION.format(table="\n".join(rows)).rstrip()]
    for rule in RULES.values():
        paragraphs = [f"**{rule.severity}**: {rule.summary}", *rule.explanation.split("\n\n")]
        parts += [f"## {rule.name}", *(fill(p, 100, break_on_hyphens=False) for p in paragraphs)]
        if example := rule.example:
            parts += ["Wrong:", f"```python\n{example.wrong}\n```"]
            parts += ["Right:", f"```python\n{example.right}\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path("docs/rules.md").write_text(manual(), encoding="utf-8")
