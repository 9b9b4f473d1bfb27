import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent
MODELS = HERE / "models.py"
LIMIT_SECONDS = 240
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(HERE.parent.parent),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, folder, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=folder,
        env=os.environ | ENVIRONMENT | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(processes):
    try:
        outputs = [process.communicate(timeout=LIMIT_SECONDS) for process in processes]
    finally:
        for process in processes:
            # torchrun passes the signal on to its ranks.
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()
    return [
        SimpleNamespace(code=process.returncode, out=out, err=err)
        for process, (out, err) in zip(processes, outputs, strict=True)
    ]


def configure(folder, targets):
    """A target is a name in models.py, or the text of a table."""
    listed = [t if t.startswith("{") else f"'{MODELS}:{t}'" for t in targets]
    text = f"[tool.modinspect]\nmodels = [{', '.join(listed)}]\n"
    (folder / "pyproject.toml").write_text(text)


@pytest.fixture(scope="session")
def target():
    return lambda name: f"{MODELS}:{name}"


@pytest.fixture(scope="session")
def torchrun(tmp_path_factory):
    """One job on many targets. Parsing its output also proves that it was printed once."""

    def run(command, targets, *options, ranks=2):
        folder = tmp_path_factory.mktemp("job")
        configure(folder, targets)
        launcher = ["torch.distributed.run", "--nproc-per-node", ranks]
        launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        arguments = [*launcher, "-m", "modinspect", command, "--format", "json", *options]
        (job,) = finish([start(arguments, folder)])
        assert job.out, job.err
        job.folder, job.reports = folder, json.loads(job.out)["models"]
        job.models = dict(zip(targets, job.reports, strict=True))
        return job

    return run


@pytest.fixture
def by_hand(tmp_path):
    """Ranks with torchrun's variables and no torchrun, which would hide their exit codes."""

    def run(*arguments, ranks=(0, 1)):
        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = ["modinspect", *arguments]
        return finish([start(command, tmp_path, RANK=rank, **shared) for rank in ranks])

    return run
