"""How many of other people's models are traced whole with no inputs.

pip install -r benchmarks/guessing/requirements.txt
python -m benchmarks.guessing [BATCH]...

A batch is a module under benchmarks/, such as guessing.second or sweep.first.
"""

import sys
import warnings
from importlib import import_module

import torch

import modinspect


def shortfall(case):
    """Why a trace with no inputs lacks a call that the right inputs make. None if it lacks none."""
    torch.manual_seed(0)
    model = case.build()
    right = modinspect.trace(model, case.args, case.kwargs, backward=False)
    try:
        guessed = modinspect.trace(model, backward=False)
    except modinspect.InspectError as error:
        return str(error)
    missed = sorted({call.fqn for call in right.calls} - {call.fqn for call in guessed.calls})
    return guessed.error or (f"did not call {missed[:3]}" if missed else None)


def main(batches):
    warnings.simplefilter("ignore")
    for batch in batches:
        libraries, whole = import_module(f"benchmarks.{batch}").LIBRARIES, []
        for library in libraries:
            for case in list(library()):
                if why := shortfall(case):
                    print(f"{library.__name__}.{case.name}: {why.splitlines()[0]}", flush=True)
                whole.append(why is None)
        print(f"{batch}: {sum(whole)} of {len(whole)} models from {len(libraries)} libraries")


main(sys.argv[1:] or ["guessing.first", "guessing.second"])
