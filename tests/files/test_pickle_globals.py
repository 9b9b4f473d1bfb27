"""What is trusted is decided from the names in a pickle, so none may be missed."""

import io
import os
import pickle
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

from modinspect import formats
from tests.files.models import Tied
from tests.files.test_bad_input import saved, zipped

MKDIR = f"{os.mkdir.__module__}.mkdir"
MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)
NOTHING = pickle.dumps([], 2)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def named(cli):
    """What `lint --static` says that loading would call."""

    def lint(path):
        result = cli("lint", "--static", path, "--format", "json")
        assert result.code != 0
        errors = [f for f in result.model["findings"] if f["severity"] == "error"]
        return [name for f in errors if f["rule"] == "unsafe-pickle" for name in f["subjects"]]

    return lint


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", range(1, 6))
def test_they_are_what_torch_load_imports(save, legacy, protocol):
    imported = set()

    class Recording:
        load = pickle.load

        class Unpickler(pickle.Unpickler):
            def find_class(self, module, name):
                imported.add(
                    f"{module}.{name}".replace("__builtin__", "builtins").replace(
                        "copy_reg", "copyreg"
                    )
                )
                return super().find_class(module, name)

    path = save(Tied(), legacy=legacy, protocol=protocol)
    torch.load(path, pickle_module=Recording, weights_only=False)
    storages = {"torch.FloatStorage", "torch.LongStorage"}  # torch answers for these itself
    assert set(formats.read_inventory(path).pickle_globals) == imported | storages


def hiding_places(call):
    plain = pickle.dumps(call, 2)
    for protocol in range(6):
        yield pickle.dumps(call, protocol)
    yield saved(call)
    yield saved(Calls(torch.storage._load_from_bytes, plain))
    for position in range(4):
        yield MAGIC + b"".join(plain[:-1] + b"0]." if n == position else NOTHING for n in range(4))
    yield pickle.dumps(Calls(int, torch.serialization.MAGIC_NUMBER), 2) + plain
    yield f"(S'x'\ni{os.mkdir.__module__}\nmkdir\n.".encode()


def test_a_call_is_named_wherever_it_is_and_never_made(tmp_path, named):
    marker, path = tmp_path / "ran", tmp_path / "file"
    for data in hiding_places(Calls(os.mkdir, str(marker))):
        path.write_bytes(data)
        assert MKDIR in named(path)
    assert not marker.exists()


def test_they_are_known_though_a_tensor_is_malformed(save, named):
    path = save([Calls(torch._utils._rebuild_tensor_v2, 1), Calls(os.mkdir, "")])
    assert MKDIR in named(path)


def test_in_a_distributed_checkpoint_and_beside_safetensors(tmp_path, save, named):
    dcp.save({"w": torch.ones(1), "extra": Calls(os.mkdir, "")}, checkpoint_id=tmp_path / "dcp")
    assert MKDIR in named(tmp_path / "dcp")
    (tmp_path / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    save(Calls(os.mkdir, ""), "pytorch_model.bin")
    assert MKDIR in named(tmp_path)


def pickle_that_is_also_a_tar():
    with tarfile.open(
        fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT
    ) as tar:
        tar.addfile(tarfile.TarInfo("cmod\nname\n."))
    return buffer.getvalue()


TWICE = zipped([("m/data.pkl", NOTHING), ("m/copy.pkl", NOTHING)]).replace(b"copy", b"data")
ONE = zipped([("m/data.pkl", NOTHING)])
UNACCOUNTABLE = {
    "extension code": b"\x80\x02\x82\x01.",
    "computes the name": b"\x80\x04cm\nf\n)R\x8c\x01x\x93.",
    "computes a pickle": b"\x80\x02ctorch.storage\n_load_from_bytes\ncm\nf\n)R\x85R.",
    "crosses the end of a frame": b"\x80\x04\x95\x01\0\0\0\0\0\0\0K\x01.",
    "m/data.pkl is ambiguous": TWICE,
    "m/DATA.pkl is ambiguous": zipped([("m/data.pkl", NOTHING), ("m/DATA.pkl", NOTHING)]),
    "directory is not where it says": ONE + ONE,
    "tar archive": pickle_that_is_also_a_tar(),
}


@pytest.mark.parametrize("cause", UNACCOUNTABLE)
def test_what_cannot_be_accounted_for_is_refused(cli, tmp_path, cause):
    (tmp_path / "file").write_bytes(UNACCOUNTABLE[cause])
    result = cli("lint", "--static", tmp_path / "file")
    assert result.code == 2
    assert cause in result.err
