"""Write model.pt, as TorchScript so that it runs without its source.

Run it with: python -m sample_models.save
"""

import io
import zipfile
from pathlib import Path

import torch

from sample_models.tiny_lm import TinyLM


def save(path):
    torch.manual_seed(0)
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(TinyLM()), buffer)
    # The debug records hold source text and absolute paths, and the model runs without them.
    with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as slim:
        for record in whole.infolist():
            if not record.filename.endswith(".debug_pkl"):
                slim.writestr(record, whole.read(record))


if __name__ == "__main__":
    save(Path(__file__).with_name("model.pt"))
