"""The module that reads each format.

Each has `read(source, key) -> Inventory`, and `scan(source)`, which passes every pickle that a
loader would open to `source.unpickler` and needs no tensor to make sense.
"""

from importlib import import_module
from types import ModuleType

_READERS = {
    "torch-zip": "torch_zip",
    "torch-legacy": "torch_legacy",
    "pickle": "torch_legacy",
    "torchscript": "torchscript",
    "pt2": "pt2",
    "safetensors": "safetensors",
    "sharded": "sharded",
    "dcp": "dcp",
}


def reader_of(format: str) -> ModuleType:
    """Imported on use, to keep start-up short."""
    return import_module(f"modinspect.formats.{_READERS[format]}")
