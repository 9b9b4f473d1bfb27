"""Snapshots of a model's structure, and what differs between two of them."""

from modinspect.compare.comparison import blind_spots, compare
from modinspect.compare.snapshot import Snapshot, snapshot_of
from modinspect.compare.snapshot_file import is_snapshot, read_snapshot, snapshot_text

__all__ = [
    "Snapshot",
    "blind_spots",
    "compare",
    "is_snapshot",
    "read_snapshot",
    "snapshot_of",
    "snapshot_text",
]
