"""Fuzzes a reader with atheris, starting from files that torch writes. Not run by pytest.

pip install atheris
python -m tests.files.fuzz torch-zip -max_total_time=180

Anything but an InspectError is a finding, and so is an input that takes 5 s or 1 GB.
"""

import contextlib
import itertools
import multiprocessing
import random
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

# target -> (the seed, and the records of it to mutate; None mutates the file itself)
TARGETS = {
    "zip": [("small.pt", None)],
    "torch-zip": [(name, "data.pkl") for name in ("module.pt", "training.pt", "odd.pt", "many.pt")],
    "torch-legacy": [("old.pt", None), ("oldest.pt", None), ("plain.pkl", None)],
    "torchscript": [("script.pt", name) for name in ("data.pkl", "constants.pkl", "models.py")],
    "pt2": [
        ("model.pt2", name)
        for name in ("weights_config.json", "constants_config.json", "model.json")
    ],
    "safetensors": [
        ("hub/shard", None),
        ("hub/model.safetensors.index.json", None),
        ("hub/config.json", None),
    ],
    "dcp": [("dcp/.metadata", None), ("dcp/__0_0.distcp", None)],
}
JSON_VALUE = re.compile(rb'"[^"]*"|-?\d+|true|false|null')
ODD_VALUES = b'0 1 -1 99 1099511627776 1e99 "" "." "../x" true false null [] {}'.split()


def write_seeds(folder):
    import json
    import pickle

    import numpy as np
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    from tests.files.models import Tagged, trained

    model, optimizer = trained()
    grid, ids = torch.arange(24.0).view(4, 6), torch.tensor([1, 2])
    odd = {
        "views": [
            grid,
            grid.t()[1::2],
            grid[0].expand(2, 6),
            grid.bfloat16().to(torch.float8_e5m2),
        ],
        "sparse": [grid.to_sparse(), grid.to_sparse_csr()],
        "quantized": torch.quantize_per_channel(grid, grid[:, 1], ids.repeat(2), 0, torch.qint8),
        "other": [grid.as_subclass(Tagged), grid.to("meta"), torch.nn.LazyLinear(2)],
    }
    training = {"model": model.head.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    torch.save(grid, folder / "small.pt")
    torch.save(model, folder / "module.pt", pickle_protocol=4)
    torch.save(training | {"loss": grid[1, 1], "best": np.float64(1)}, folder / "training.pt")
    torch.save(odd, folder / "odd.pt")
    torch.save([torch.ones(2) for _ in range(45)], folder / "many.pt")
    torch.save(odd, folder / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(model.head, folder / "oldest.pt", pickle, 1, _use_new_zipfile_serialization=False)
    (folder / "plain.pkl").write_bytes(pickle.dumps(model.head.state_dict()))
    torch.jit.trace(model.eval(), ids).save(folder / "script.pt")
    torch.export.save(torch.export.export(model, (ids,)), folder / "model.pt2")
    dcp.save({"model": model.head.state_dict(), "step": 1}, checkpoint_id=folder / "dcp")
    (hub := folder / "hub").mkdir()
    save_file({"shared.weight": grid, "b": ids}, hub / "shard", {"a.b": "b"})
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"b": "shard"}}))
    config = {"tie_word_embeddings": True, "architectures": ["AForCausalLM"], "model_type": "a"}
    (hub / "config.json").write_text(json.dumps(config))


class Seed:
    """A valid file or folder, with one file or record that can be replaced."""

    def __init__(self, seeds, scratch, name, ending):
        self.file, self.target = scratch / name, scratch / Path(name).parts[0]
        shutil.copytree(seeds, scratch)
        self.original, self.record = self.file.read_bytes(), None
        if ending:
            with zipfile.ZipFile(self.file) as archive:
                self.records = {name: archive.read(name) for name in archive.namelist()}
            self.record = next(name for name in self.records if name.endswith(ending))
            self.original = self.records[self.record]

    def write(self, data):
        if self.record is None:
            self.file.write_bytes(data)
            return
        with zipfile.ZipFile(self.file, "w") as archive:
            for name, content in (self.records | {self.record: data}).items():
                archive.writestr(name, content)


def main(folder, target, *flags):
    import atheris

    with atheris.instrument_imports(include=["modinspect"]):
        from modinspect import formats
        from modinspect.errors import InspectError
        from modinspect.formats import (  # noqa: F401  # noqa: F401
            dcp,
            elements,
            huggingface,
            pt2,
            sharded,
            torch_legacy,
            torchscript,
        )
        from modinspect.tensors.summary import summarize

    # In a process of its own, so that torch's memory does not count.
    (originals := folder / "seeds").mkdir()
    writer = multiprocessing.Process(target=write_seeds, args=(originals,))
    writer.start()
    writer.join()
    seeds = [Seed(originals, folder / str(n), *seed) for n, seed in enumerate(TARGETS[target])]
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(bytes([number]) + seed.original)

    def read(data):
        seed = seeds[sum(data[:1]) % len(seeds)]
        seed.write(data[1:])
        with contextlib.suppress(InspectError):
            inventory = formats.read_inventory(seed.target)
            summarize("fuzzed", inventory, subtrees=True)
            for entry in inventory.entries[:12]:
                list(itertools.islice(entry.read() if entry.read else (), 1))

    def mutate(data, limit, seed):
        """Random bytes seldom leave JSON valid, so swap its values too."""
        chance = random.Random(seed)
        values = list(JSON_VALUE.finditer(data))
        if not values or b'":' not in data or chance.random() < 0.3:
            return atheris.Mutate(data, limit)
        old, new = chance.choice(values), chance.choice([chance.choice(values)[0], *ODD_VALUES])
        return (data[: old.start()] + new.ljust(len(old[0])) + data[old.end() :])[:limit]

    settings = ["-timeout=5", "-rss_limit_mb=1000", "-keep_seed=1", "-reduce_inputs=0"]
    atheris.Setup([sys.argv[0], str(corpus), *settings, *flags], read, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
