"""Finding an index that is out of range before the operator does.

A guess may cause one, and on an accelerator that error would end all further use of the device.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_ALONG_AN_AXIS = ("index_select", "index_add", "index_copy", "index_fill", "index_reduce", "gather")


def check_indices(name: str, args: Sequence[Any]) -> None:
    """`name` is the operator's, such as `embedding`."""
    for indices, lowest, size in _lookups(name.strip("_"), args):
        is_whole = indices.dtype in (torch.int32, torch.int64)
        if is_whole and indices.numel() and not (lowest <= indices.min() and indices.max() < size):
            raise IndexError(f"index out of range: {int(indices.max())} in a size of {size}")
    if name == "binary_cross_entropy" and not all(((t >= 0) & (t <= 1)).all() for t in args[:2]):
        raise RuntimeError("all elements of input and target should be between 0 and 1")


def _lookups(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, the lowest that is allowed, and the size that they index."""
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], 0, len(args[0])
    elif name == "embedding_renorm":
        yield args[1], -len(args[0]), len(args[0])
    elif name in _ALONG_AN_AXIS or name.startswith("scatter"):
        if -args[0].dim() <= args[1] < args[0].dim():
            size = args[0].shape[args[1]]
            yield args[2], -size if name == "index_fill" else 0, size
    elif name in ("index", "index_put", "index_put_impl", "unsafe_index"):
        sizes = list(args[0].shape)
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if sizes and indices is not None and not is_mask:
                yield indices, -sizes[0], sizes[0]
            del sizes[: indices.dim() if is_mask else 1]
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("nll_loss_forward", "nll_loss2d_forward") and args[0].dim():
        scores, classes, ignored = args[0], args[1], args[4]
        yield classes[classes != ignored], 0, scores.shape[min(1, scores.dim() - 1)]
