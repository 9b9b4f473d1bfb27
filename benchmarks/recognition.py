"""How many of timm's and torchvision's architectures are recognised from a bare state dict.

python -m benchmarks.recognition [EVERY_NTH]

Each is built without weights and saved twice: as it comes, and as a fine-tuned plain dict with
other classes, one channel and a `module.` prefix. An answer is wrong if it leaves out the true
architecture, or if the model that it names does not have just the saved shapes.
"""

import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from modinspect import formats, recognition
from tools import architectures

FINE_TUNED = {"num_classes": 37, "in_chans": 1}


def shapes(state):
    return {key.removeprefix("module."): tensor.shape for key, tensor in state.items()}


def verdict(library, name, init, state, file):
    torch.save(state, file)
    found = recognition.matches(formats.read_inventory(file))
    if not found:
        return "not recognised"
    first, true = found[0], f"{library}:{name}"
    if (first.spec, first.init) == (true, init):
        return "named first"
    built = architectures.build(first.library, first.name, **first.init).state_dict()
    if shapes(built) != shapes(state) or true not in [match.spec for match in found]:
        return "wrong"
    return "named first" if first.spec == true else "named among twins"


def main(step):
    counts = {"as it comes": Counter(), "fine-tuned": Counter()}
    with TemporaryDirectory() as folder:
        for library, name in list(architectures.names())[::step]:
            for kind, init in zip(counts, ({}, FINE_TUNED), strict=True):
                if name.startswith("raft") and init:
                    continue  # optical flow has no classes
                if library == "torchvision" and any(w in name for w in ("rcnn", "ssd", "_fpn")):
                    init = {key: init[key] for key in init.keys() - {"in_chans"}}
                state = architectures.build(library, name, **init).state_dict()
                # A real tensor would make the file larger, and the answer no different.
                for key in state:
                    state[key] = state[key].to("meta")
                if init:
                    state = {f"module.{key}": tensor for key, tensor in state.items()}
                result = verdict(library, name, init, state, Path(folder, "model.pt"))
                counts[kind][result] += 1
                if not result.startswith("named"):
                    print(f"{library}:{name} {init}: {result}", flush=True)
    for kind, results in counts.items():
        print(f"{kind}, of {results.total()}: {dict(results)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
