"""Training in processes that the script starts."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses a shell"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded"),
]

TRAIN = """
    import os, signal, subprocess
    import torch.distributed as dist
    import torch.multiprocessing as mp

    def train(rank=0, size=0, address=None, dies=None):
        model = mlp(8, 4)
        if size:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", address, rank=rank, world_size=size)
            model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, (x, y) in enumerate(batches()):
            if (rank, step) == (1, 2) and dies:
                dies()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            torch.save(step, "best.pt")
"""
STALE = TRAIN.replace("optimizer.zero_grad()", "pass").replace("backward()", "backward()  # here")
LAST_LINE = "\n        open('after', 'w')\n"


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"tcp://127.0.0.1:{free.getsockname()[1]}"


def rules_of(out):
    return [f["rule"] for model in json.loads(out)["models"] for f in model["findings"]]


@pytest.mark.parametrize(
    "start",
    [
        "(child := mp.get_context('fork').Process(target=train)).start(); child.join()",
        "with mp.get_context('fork').Pool(2) as pool: pool.apply(train)",
        "train() if sys.argv[1:] else os.system(f'{sys.executable} train.py 1; touch after')",
    ],
)
def test_the_training_is_followed_and_nothing_after_it_runs(run, findings, start):
    result = run(
        f"{STALE}    if __name__ == '__main__':\n        {start}{LAST_LINE}", "--keep=after"
    )
    assert (result.code, result.json["steps"]) == (1, 4), result.err
    assert findings(result.out) == [("stale-gradient", "error", True)]
    assert (os.listdir(), result.json["ended"]) == (["train.py"], [])


def test_a_process_that_is_never_joined(run):
    result = run(STALE + "    mp.get_context('fork').Process(target=train).start()")
    assert rules_of(result.out) == ["stale-gradient"]


def test_helpers_work_as_they_would(run):
    result = run(
        TRAIN
        + """
    context = mp.get_context("fork")
    with context.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    (failing := context.Process(target=sys.exit, args=(7,))).start()
    failing.join()
    assert failing.exitcode == 7
    train()
    """,
        "--keep=best.pt",
    )
    assert (result.code, result.json["steps"], result.err) == (0, 4, "")


def test_spawned_ranks_are_compared_and_their_files_put_back(process, script, tmp_path, address):
    Path("best.pt").write_text("a week of training")
    spawn = f"    if __name__ == '__main__':\n        mp.spawn(train, (2, {address!r}), nprocs=2)"
    result = process("run", "--format=json", script(TRAIN + spawn + LAST_LINE), cwd=tmp_path)
    assert rules_of(result.out) == ["same-batch"], result.err
    files = result.json["files"]
    assert (files["restored"], files["set_aside"], result.json["ended"]) == (["best.pt"], [], [])
    assert Path("best.pt").read_text() == "a week of training"


@pytest.mark.parametrize(
    ("death", "words"),
    [("os.kill(os.getpid(), 9)", "from rank 1, which died"), ("1 / 0", "On rank 1: ")],
)
def test_a_rank_that_dies_is_named(run, address, death, words):
    start = f"mp.start_processes(train, (2, {address!r}, lambda: {death}), 2, start_method='fork')"
    result = run(f"{TRAIN}    {start}")
    assert (result.code, words in result.err) == (2, True), result.err
    assert (result.json["steps"], bool(result.model["calls"])) == (2, True)


def test_a_follower_that_is_ended_as_it_reports_still_does(run):
    ended = """
    def train_and_be_ended():
        from modinspect.jobs import run
        judged = run._judged
        run._judged = lambda *given: (os.kill(os.getpid(), signal.SIGTERM), judged(*given))[1]
        train()
    mp.start_processes(lambda _: train_and_be_ended(), start_method="fork")
    """
    assert rules_of(run(STALE + ended).out) == ["stale-gradient"]


def test_a_timeout_reports_what_the_child_saw(run):
    slow = TRAIN.replace('torch.save(step, "best.pt")', "signal.pause()")
    start = "    mp.start_processes(train, nprocs=1, start_method='fork')"
    result = run(slow + start, "--timeout=6")
    assert (result.code, result.json["steps"]) == (2, 1)
    assert "in 6 s" in result.err


def test_a_process_that_cannot_be_followed_is_no_pass(run):
    result = run("import os\nNet()(torch.ones(2, 8))\nos.system(f'{sys.executable} -c pass')")
    assert (result.code, "could not be followed" in result.err) == (2, True)


CALLS_A_MODEL = """
    import os, subprocess
    import torch.multiprocessing as mp
    Net()(torch.ones(2, 8))
    fork = mp.get_context("fork")
    unseen = lambda: subprocess.run([sys.executable, "-I", "-c", "pass"])
    def twice():
        for _ in range(2):
            (child := fork.Process(target=int)).start(); child.join()
    """


@pytest.mark.parametrize(
    ("start", "code"),
    [
        ("(child := fork.Process(target=twice)).start(); child.join()", 0),
        ("(child := fork.Process(target=twice)).start(); child.join(); unseen()", 2),
        ("(child := fork.Process(target=unseen)).start(); child.join()", 2),
        ("os.wait() if os.fork() else os._exit(0)", 2),
        ("subprocess.run(['./fit'])", 2),
        ("os.rename('fit', 'gdown'); subprocess.run(['./gdown', 'data'])", 0),
        ("open('prep.py', 'w').close(); os.system(f'{sys.executable} prep.py $PWD *.py')", 0),
        ("with fork.Manager(): os.system('mkdir out; cat train.py > out/copy')", 0),
    ],
)
def test_a_follower_answers_only_for_its_own_start(run, tmp_path, start, code):
    (tmp_path / "fit").write_text(f"#!{sys.executable} -I\n")
    (tmp_path / "fit").chmod(0o755)
    result = run(CALLS_A_MODEL + start)
    assert (result.code, "could not be followed" in result.err) == (code, bool(code)), result.err


def test_an_unseen_helper_is_no_error_once_the_training_is_seen(run):
    start = "(child := fork.Process(target=train)).start(); child.join()"
    assert run(f"{TRAIN}{CALLS_A_MODEL}unseen(); {start}").code == 0


def test_a_module_is_followed_behind_joined_flags(run):
    Path("idle.py").write_text(
        "import sys; print(sys.argv[1:], sys.warnoptions, sys.flags.optimize)"
    )
    result = run(
        f"{CALLS_A_MODEL}os.system(f'{{sys.executable}} -W ignore -X utf8 -uOm idle -m 1 > said')",
        "--keep=said",
    )
    assert (result.code, Path("said").read_text()) == (0, "['-m', '1'] ['ignore'] 1\n")


def test_ranks_of_srun_give_one_report(script, address):
    name = script(TRAIN + f"    train(int(os.environ['SLURM_PROCID']), 2, {address!r})")
    Path("best.pt").write_text("old")
    command = [sys.executable, "-m", "modinspect", "run", "--format=json", name]
    ranks = [
        subprocess.Popen(command, env=os.environ | {"SLURM_PROCID": n}, stdout=subprocess.PIPE)
        for n in "01"
    ]
    first, second = (rank.communicate(timeout=300)[0] for rank in ranks)
    assert (rules_of(first), second) == (["same-batch"], b"")
    assert Path("best.pt").read_text() == "old"


@pytest.mark.parametrize("variable", [("RANK", "-1"), ("RANK", "none"), ("SLURM_PROCID", "1")])
def test_a_process_that_is_no_rank_reports(run, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    assert rules_of(run(STALE + "    train()").out) == ["stale-gradient"]


def test_a_command_on_the_path(cli, script, tmp_path, monkeypatch):
    command = tmp_path / "bin" / "fit"
    command.parent.mkdir()
    command.write_text(f"#!{sys.executable}\n" + Path(script(STALE + "    train()")).read_text())
    command.chmod(0o755)
    monkeypatch.setenv("PATH", str(command.parent), prepend=os.pathsep)
    assert rules_of(cli("run", "--format=json", "fit").out) == ["stale-gradient"]
    refused = cli("run", "ls")
    assert (refused.code, "ls is not a Python script" in refused.err) == (2, True)


def test_lightning_with_two_devices(process, script, tmp_path):
    name = script(
        """
    import lightning
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(8, 4)
        def training_step(self, x, index):
            return self.net(x).square().mean()
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, logger=False)
    trainer.fit(Lit(), torch.utils.data.DataLoader(torch.randn(200, 8), 4, shuffle=True))
    """
    )
    result = process("run", "--format=json", name, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (result.code, rules_of(result.out)) == (0, []), result.err
    assert "replicas-differ" not in [skip["rule"] for skip in result.model["skipped"]]
    assert ("checkpoint" in result.json["reached"], os.listdir()) == (True, ["train.py"])
