"""How many of other people's models get an error or a warning that their source does not bear out.

uv pip install -e . -r benchmarks/sweep/requirements.txt
python -m benchmarks.sweep [--batch NAME] [LIBRARY | LIBRARY.MODEL]...
"""

import argparse
import warnings
from collections import Counter

import modinspect
from benchmarks.sweep import BATCHES, cases
from benchmarks.sweep.real_faults import REAL_FAULTS


def linted(case):
    """Print what is wrong with lint's answer, and count the model."""
    report = modinspect.lint(case.build(), case.args, case.kwargs)
    real = REAL_FAULTS.get(case.name, {})
    loud = [finding for finding in report.findings if finding.severity != "note"]
    noise = [f"{each.rule}: {each.message}" for each in loud if each.rule not in real]
    noise += [report.error] if report.error else []
    lost = real.keys() - {finding.rule for finding in loud}
    for line in (*noise, *(f"{rule} no longer finds its real fault" for rule in lost)):
        print(f"{case.name}: {line}", flush=True)
    return {"noisy": bool(noise), "with a real fault": bool(real), "that lost one": bool(lost)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("only", nargs="*")
    parser.add_argument("--batch", choices=BATCHES, action="append")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for batch in arguments.batch or BATCHES:
        counts, libraries = Counter(), set()
        for case in cases([batch], arguments.only):
            libraries.add(case.name.partition(".")[0])
            counts.update({"models": 1} | linted(case))
        figures = ", ".join(f"{int(count)} {what}" for what, count in counts.items())
        print(f"{batch}: {len(libraries)} libraries, {figures}", flush=True)


main()
