"""For each form of each model: how many of its real predictions change, and what `diff` says.

pip install -r benchmarks/shipping/requirements.txt    # and the program espeak-ng
python -m benchmarks.shipping [Language Embedding Vision Speech]

`diff` sees only the inputs that it guesses. A form is sound if under a tenth of the predictions
change, and ruined if over a fifth do.
"""

import copy
import sys
import warnings

import torch
import transformers

import modinspect
from benchmarks.shipping import forms, models
from modinspect.render.outputs_facts import fidelity

SOUND, RUINED = 0.1, 0.2
SPEECH = ("torchao int8 weights", "dynamic int8, all", "bitsandbytes nf4", "torchao int4, by row")
TASKS = {
    "Language": (forms.CASTS | forms.FOR_TRANSFORMERS, {}),
    "Embedding": (forms.CASTS | forms.FOR_TRANSFORMERS | {"ONNX int8": forms.PublishedOnnx}, {}),
    "Vision": (forms.CASTS | forms.FOR_CONVOLUTIONS, {}),
    "Speech": (
        {name: forms.FOR_TRANSFORMERS[name] for name in SPEECH},
        {"input": "input_features=1x80x3000"},
    ),
}


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    wrong = 0
    for name in names or TASKS:
        task, (tried, options) = getattr(models, name)(), TASKS[name]
        model = task.load().eval()
        with torch.no_grad():
            truth = task.predict(model)
        for form, make in tried.items():
            with torch.no_grad():
                other = make(copy.deepcopy(model))
                changed = float((task.predict(other) != truth).float().mean())
            outputs = modinspect.diff(model, other, outputs=True, **options).outputs
            wrong += changed > RUINED if outputs.agree else changed < SOUND
            cells = (task.name, form, outputs.precision, f"{changed:.0%} of {len(truth)}")
            measured = fidelity(outputs.returned[0].fidelity)
            cause = next((pair.cause for pair in outputs.returned if pair.cause), "")
            print(
                *cells, measured, "pass" if outputs.agree else "fail", cause, sep=" | ", flush=True
            )
    print(f"Wrong verdicts: {wrong}")


if __name__ == "__main__":
    main(sys.argv[1:])
