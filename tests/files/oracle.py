"""What torch itself says about tensors, for comparison with what the readers say."""

import numpy as np
import torch

from modinspect import formats
from modinspect.tensors.summary import summarize


def report_on(path, key=None):
    return summarize(path.name, formats.read_inventory(path, key))


def entries_of(path, key=None):
    return {entry.name: entry for entry in formats.read_inventory(path, key).entries}


def values_of(entry):
    return np.concatenate([np.empty(0, np.uint8), *entry.read()])


def assert_same(entries, tensors):
    assert set(entries) == set(tensors)
    for name, tensor in tensors.items():
        entry = entries[name]
        assert (entry.shape, f"torch.{entry.dtype}") == (tuple(tensor.shape), str(tensor.dtype))
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        wide = plain.to(torch.complex128 if plain.is_complex() else torch.float64)
        expected = wide.resolve_conj().resolve_neg().flatten().numpy()
        np.testing.assert_array_equal(values_of(entry).astype(expected.dtype), expected, name)


def groups_of(report):
    return {(frozenset(group.names), group.relation) for group in report.shared}
