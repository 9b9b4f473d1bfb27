import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import pytest
import torch
from safetensors.torch import save as safetensors_bytes

from modinspect import formats
from modinspect.errors import InspectError
from tests.files.models import Tied


def saved(value, **how):
    torch.save(value, buffer := io.BytesIO(), **how)
    return buffer.getvalue()


def zipped(records, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in records:
            archive.writestr(name, data)
    return buffer.getvalue()


def edited(change):
    """A checkpoint of 77 floats, with `change(name, data)` applied to each record."""
    with zipfile.ZipFile(io.BytesIO(saved({"w": torch.ones(7, 11)}))) as archive:
        records = [(name, change(name, archive.read(name))) for name in archive.namelist()]
    return zipped([(name, data) for name, data in records if data is not None])


def with_shape(opcodes):
    return edited(lambda _, data: data.replace(b"K\x07K\x0b", opcodes))


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))
    return buffer.getvalue()


def safetensors(data=4, **fields):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | fields})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(data)


def index(shard):
    return json.dumps({"weight_map": {"w": shard}}).encode()


def nested(value, levels, copies):
    for _ in range(levels):
        value = [value] * copies
    return value


HUGE = b"\x8a\x06\x00\x00\x00\x00\x00\x01"
BAD = {
    "is empty": lambda: b"",
    "no directory at its end": lambda: saved(torch.ones(99))[:-30],
    "ends within storage 1": lambda: saved(torch.ones(99), _use_new_zipfile_serialization=False)[
        :-1
    ],
    "Git LFS pointer": lambda: (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    ),
    "HTML page": lambda: b"\n<!DOCTYPE html><html>",
    "gzip": lambda: gzip.compress(saved({})),
    "xz": lambda: lzma.compress(saved({})),
    "tar archive": tarred,
    "zip of other files": lambda: zipped([("model.pt", saved({}))]),
    "GGUF": lambda: b"GGUF\x03\0\0\0" + bytes(16),
    "ONNX": lambda: b"\x08\x08\x12\x07pytorch\x1a\x032.0",
    "unfinished download": lambda: bytes(4096),
    "not a PyTorch or safetensors model": lambda: b"Entry not found",
    "JSON, but not a model": lambda: b'{"error": "denied"}',
    "storage data/0 is missing": lambda: edited(lambda n, data: None if n.endswith("/0") else data),
    "outside its storage": lambda: with_shape(b"K\x08K\x0b"),
    "absurd shape": lambda: with_shape(HUGE + HUGE),
    "shape of w is absurd": lambda: with_shape(b"J\xff\xff\xff\xffK\x0b"),
    "bytes of header": lambda: b"\xff" * 7 + b"\x7f" + safetensors()[8:],
    "ends within its header": lambda: safetensors()[:20],
    "only 3 are there": lambda: safetensors(3),
    "after its last tensor": lambda: safetensors(5),
    "leave a gap": lambda: safetensors(8, data_offsets=[4, 8]),
    "does not fit": lambda: safetensors(shape=[2]),
    "data.pkl fails its checksum": lambda: saved({"weight": 1}).replace(b"weight", b"wEight"),
    "header cannot be read": lambda: safetensors(shape="1"),
    "needs the shard gone.bin": lambda: index("gone.bin"),
    "../w.bin, which is outside": lambda: index("../w.bin"),
    "/w.bin, which is outside": lambda: index("/w.bin"),
    "named as a shard": lambda: index("file"),
    "levels of nesting": lambda: b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".",
    "repeated names": lambda: saved(nested(torch.ones(1), 60, 2)),
    "characters in a name": lambda: saved({"k" * 5000: torch.ones(1)}),
    "pickled objects": lambda: b"\x80\x02" + b"}" * 2_100_000 + b".",
    "pickle steps": lambda: b"\x80\x02N" + b"q\x00" * 5_100_000 + b".",
    "inflated bytes of metadata": lambda: zipped(
        [("m/data.pkl", bytes(2_000_000))], zipfile.ZIP_DEFLATED
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_its_cause(cli, tmp_path, cause):
    (path := tmp_path / "file").write_bytes(BAD[cause]())
    result = cli("params", path)
    assert result.code == 2
    assert result.err.startswith(f"error: {path} ")
    assert cause in result.err.replace(str(path), "")
    assert not any(word in result.err for word in ("--trust", "weights_only", "--verbose"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "holds no model file"),
        (["config.json"], "--fake"),
        (["a.pt", "b.pt"], "Give one: a.pt, b.pt"),
        (["w-00001-of-00002.bin"], ".index.json is missing"),
    ],
)
def test_a_folder_without_one_model(cli, tmp_path, files, cause):
    for name in files:
        (tmp_path / name).write_bytes(b"{}" if name.endswith("json") else saved({}))
    result = cli("params", tmp_path)
    assert result.code == 2
    assert cause in result.err


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02Nr\xff\xff\xff\x7f.",
        b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns.",
        b"\x80\x02})" + b"\x85" * 300_000 + b"Ns.",
        pickle.dumps(nested(1, 100, 2)),
    ],
    ids=["huge memo index", "key that repeats itself", "deep key", "exponential list"],
)
def test_pickles_that_stall_or_crash_an_ordinary_unpickler(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert formats.read_inventory(tmp_path / "file").entries == ()


@pytest.mark.parametrize("zipped", [True, False, None], ids=["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    if zipped is None:
        whole = safetensors_bytes({"a": torch.ones(9), "b": torch.ones(9)})
    else:
        whole = saved(Tied().state_dict(), _use_new_zipfile_serialization=zipped)
    for size in range(0, len(whole), 1 + len(whole) // 300):
        (tmp_path / "file").write_bytes(whole[:size])
        with pytest.raises(InspectError):
            formats.read_inventory(tmp_path / "file")
