"""Tells formats apart by their content, and says what a file is if it is not a model."""

import re

from modinspect.formats import archive
from modinspect.formats.limits import BadFile
from modinspect.formats.source import Source
from modinspect.text import some

LFS_POINTER = b"version https://git-lfs"
_HEAD = 512
_JSON_HEAD = 1 << 20
_UNPACK = "Unpack it and give the model file inside."
_NOT_TORCH = "which is not a PyTorch format. Give the checkpoint that it was converted from."
_OTHER_FILES = {
    LFS_POINTER: "is a Git LFS pointer, not the model. Fetch it: git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|meta|script)": (
        "is an HTML page, not a model. The download failed, or needs a login or the raw link."
    ),
    rb"\x1f\x8b\x08": f"is compressed with gzip. {_UNPACK}",
    rb"BZh\d1AY": f"is compressed with bzip2. {_UNPACK}",
    rb"\xfd7zXZ": f"is compressed with xz. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"is compressed with zstd. {_UNPACK}",
    rb"\x04\x22\x4d\x18": f"is compressed with lz4. {_UNPACK}",
    rb"7z\xbc\xaf|Rar!": f"is a compressed 7z or RAR archive. {_UNPACK}",
    rb"GGUF": f"is a GGUF file, {_NOT_TORCH}",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": f"is an ONNX model, {_NOT_TORCH}",
    rb"\x89HDF": f"is an HDF5 file, as Keras writes, {_NOT_TORCH}",
    rb"(?s)....TFL3": f"is a TensorFlow Lite model, {_NOT_TORCH}",
    rb"(?s)....ET\d\d": f"is an ExecuTorch program, {_NOT_TORCH}",
    rb"\x93NUMPY": "is a NumPy array, not a model.",
}
# A protocol's number, or how a pickle from before protocol 2 begins.
_PICKLE = rb"\x80[\x02-\x05]|\(*[ci][\w.]+\n[\w.]+\n|[\]}]q\x00|\([dl]p\d+\n|\(S['\"]"
_LEGACY = rb"(?s)\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20|L119547037146038801333356L"


def format_of(source: Source) -> str:
    head = source.span.head(_HEAD)
    if not head:
        raise BadFile("is empty.")
    if head.startswith(archive.MAGIC):
        return _zip_format(source.archive)
    if _is_tar(head):
        raise BadFile(f"is a tar archive. {_UNPACK}")
    if _is_safetensors(head) and not (re.match(_PICKLE, head) and head[4:8] != bytes(4)):
        return "safetensors"
    for signature, what in _OTHER_FILES.items():
        if re.match(signature, head):
            raise BadFile(what)
    if re.match(_LEGACY, head):
        return "torch-legacy"
    if re.match(_PICKLE, head):
        return "dcp" if b"torch.distributed.checkpoint.metadata" in head[:64] else "pickle"
    if re.match(rb"(\xef\xbb\xbf)?\s*\{", head):
        return _json_format(source)
    if not head.strip(b"\0"):
        raise BadFile("begins with zeros, as an unfinished download does. It is not a model.")
    raise BadFile(f"is not a PyTorch or safetensors model. It begins with {head[:24]!r}.")


def _json_format(source: Source) -> str:
    if b'"weight_map"' in source.span.head(_JSON_HEAD):
        return "sharded"
    hint = " Give its folder." if source.path.name == "config.json" else ""
    raise BadFile(f"is JSON, but not a model or an index of shards.{hint}")


def _is_safetensors(head: bytes) -> bool:
    """The header's length, however absurd, and then the header."""
    if head[4:8] == bytes(4):
        return bool(re.match(rb"\s*\{", head[8:]))
    return head[8:10] == b'{"' and not re.fullmatch(rb"[\s -~]*", head[:8]) and b":" in head


def _is_tar(head: bytes) -> bool:
    """By its checksum alone, as torch.load decides. It would unpickle the members."""
    if len(head) < _HEAD:
        return False
    field = head[148:156]
    digits = field.partition(b"\0")[0].strip()
    try:
        stated = int.from_bytes(field[1:]) if field[0] in (0x80, 0xFF) else int(digits or b"0", 8)
    except ValueError:
        return False
    rest = head[:148] + head[156:]
    unsigned = 256 + sum(rest)
    return stated in (unsigned, unsigned - 256 * sum(byte > 127 for byte in rest))


def _zip_format(records: archive.Archive) -> str:
    if "data.pkl" in records or "archive_format" in records:
        records.refuse_ambiguity()
        if "archive_format" in records and "data.pkl" not in records:
            return "pt2"
        return "torchscript" if "constants.pkl" in records else "torch-zip"
    names = records.all_names
    if "serialized_exported_program.json" in names:
        raise BadFile("is a .pt2 from torch 2.7 or older. Export it again with a newer torch.")
    if "model.json" in records and "version" in records:
        raise BadFile("is TorchScript from torch 1.2 or older, which torch no longer loads.")
    if any(name.endswith(".data/extern_modules") for name in names):
        raise BadFile("is a torch.package archive, which can only be read by running it.")
    if names and all(name.endswith(".npy") for name in names):
        raise BadFile("is a NumPy .npz archive, not a PyTorch model.")
    raise BadFile(f"is a zip of other files ({some(names, 3)}), not a checkpoint. {_UNPACK}")
