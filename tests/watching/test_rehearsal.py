"""Short epochs on plain loops. Each script logs what it really did, and that is the oracle."""

import json
from pathlib import Path

import pytest

ALL = ["training", "validation", "checkpoint", "next-epoch"]
SETUP = """
    import itertools
    from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

    def data(count):
        return TensorDataset(torch.randn(count, 8), torch.randint(4, (count,)))

    def log(word):
        print(f"<{word}>", file=sys.stderr)

    train, valid = DataLoader(data(8000), 8, shuffle=True), DataLoader(data(4000), 8)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(x, y):
        log("t")
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    @torch.no_grad()
    def validate(loader=valid):
        model.eval()
        return torch.cat([(log("v"), model(x).argmax(1) == y)[1] for x, y in loader])

    def save():
        log("s")
        torch.save({"model": model.state_dict()}, "last.pt")
"""
EPOCHS = """
    for epoch in range(50):
        for x, y in train:
            step(x, y)
        validate()
        save()
"""
ROUND = "ttttvvvvs"


@pytest.fixture
def rehearse(run, findings):
    """The report, and the script's own log as one word. It must be clean."""

    def rehearsed(code, *options):
        result = run(SETUP + code, *options)
        assert (result.code, findings(result.out)) == (0, []), result.out + result.err
        lines = result.err.splitlines()
        return json.loads(result.out), "".join(n[1:-1] for n in lines if n[:1] + n[-1:] == "<>")

    return rehearsed


@pytest.mark.parametrize(
    ("options", "done", "reached"),
    [
        ((), ROUND * 2, ALL),
        (("--epochs", "3", "--steps", "2"), "ttvvvvs" * 3, ALL),
        (("--epochs", "1"), ROUND, ALL[:3]),
        (("--steps", "6"), "tttttt", ALL[:1]),
    ],
)
def test_the_options_set_the_length(rehearse, options, done, reached):
    report, log = rehearse(EPOCHS, *options)
    assert (log, report["reached"], report["steps"]) == (done, reached, done.count("t"))
    assert [*report["not_reached"]] == ALL[len(reached) :]


def test_steps_alone_names_the_number_that_ends_the_epoch(rehearse):
    report, _ = rehearse(EPOCHS, "--steps", "2")
    assert "--steps 1001" in report["not_reached"]["validation"]


# fmt: off
LOOPS = {
    "a loader keeps its length": ("""
    for epoch in range(50):
        assert len(train) == len(iter(train)) == 1000
        for i, (x, y) in enumerate(train):
            step(x, y)
    """, "t" * 8),
    "accumulation": ("""
    for epoch in range(50):
        for i, (x, y) in enumerate(train, 1):
            log("b")
            F.cross_entropy(model(x), y).backward()
            if i % 3 == 0:
                log("u"); optimizer.step(); optimizer.zero_grad()
        log("e")
    """, ("bbbu" * 4 + "e") * 2),
    "losses that are summed before a backward pass": ("""
    for epoch in range(50):
        loss = 0
        for i, (x, y) in enumerate(train, 1):
            loss = loss + F.cross_entropy(model(x), y)
            if i % 6 == 0:
                log("u"); loss.backward(); optimizer.step(); optimizer.zero_grad(); loss = 0
        log("e")
    """, "uuuue" * 2),
    "accumulation behind a prefetcher": ("""
    def ahead(loader):
        held = None
        for batch in loader:
            if held is not None:
                yield held
            held = batch
        yield held
    for epoch in range(50):
        for i, (x, y) in enumerate(ahead(train), 1):
            log("b")
            F.cross_entropy(model(x), y).backward()
            if i % 3 == 0:
                log("u"); optimizer.step(); optimizer.zero_grad()
        log("e")
    """, ("bbbu" * 4 + "e") * 2),
    "a progress bar, and workers that stay": ("""
    import io
    from tqdm import tqdm
    train = DataLoader(data(800), 8, num_workers=1, persistent_workers=True)
    for epoch in range(50):
        for x, y in tqdm(train, disable=epoch == 0, file=io.StringIO()):
            step(x, y)
        validate(); save()
    """, ROUND * 2),
    "a new loader in each epoch": ("""
    for epoch in range(50):
        for x, y in DataLoader(data(800), 8):
            step(x, y)
        validate(); save()
    """, ROUND * 2),
    "a copy of the model for each client": ("""
    for loader in [DataLoader(data(80), 8, shuffle=True) for _ in range(9)]:
        model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            step(x, y)
    """, "t" * 8),
    "an endless iterator under a loader of the script's own": ("""
    class Endless(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, batch_sampler=itertools.cycle([range(8), range(8, 16)]))
            self.iterator = super().__iter__()
        def __len__(self):
            return 1000
        def __iter__(self):
            for _ in range(len(self)):
                yield next(self.iterator)
    train = Endless(data(16))
    """ + EPOCHS, ROUND * 2),
    "a stream": ("""
    class Stream(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.randn(8), torch.randint(4, ())
    train = DataLoader(Stream(), 8)
    """ + EPOCHS, ROUND * 2),
    "two loaders side by side": ("""
    other = DataLoader(data(16), 8)
    for epoch in range(50):
        for (a, b), (x, y) in zip(itertools.cycle(other), train):
            step(torch.cat([x, a]), torch.cat([y, b]))
        validate(); save()
    """, ROUND * 2),
    "two loops in one epoch": ("""
    for epoch in range(50):
        for x, y in train:
            step(x, y)
        for x, y in train:
            step(-x, y)
        validate(); save()
    """, ("tttt" + ROUND) * 2),
    "the training set is scored too": ("""
    for epoch in range(50):
        for x, y in train:
            step(x, y)
        validate(train); validate(); save()
    """, "ttttvvvvvvvvs" * 2),
    "one loop for both phases": ("""
    for epoch in range(50):
        for loader in (train, valid):
            for x, y in loader:
                if loader is train:
                    step(x, y)
                else:
                    validate([(x, y)])
        save()
    """, ROUND * 2),
    "a pass without a model stays whole": ("""
    assert sum(len(x) for x, y in valid) == 4000
    looked_at = iter(valid); next(looked_at)
    """ + EPOCHS, ROUND * 2),
    "features that the training needs stay whole": ("""
    frozen = mlp(8, 8).eval().requires_grad_(False)
    features = torch.cat([frozen(x) for x, y in DataLoader(data(400), 8)])
    train = DataLoader(TensorDataset(features, torch.randint(4, (400,))), 8, shuffle=True)
    """ + EPOCHS, ROUND * 2),
    "validation comes first": ("""
    validate()
    """ + EPOCHS, "vvvv" + ROUND * 2),
    "an attack while validating": ("""
    for epoch in range(50):
        for x, y in train:
            step(x, y)
        model.eval()
        for x, y in valid:
            log("v")
            F.cross_entropy(model(x.requires_grad_()), y).backward()
        save()
    """, ROUND * 2),
    "epochs of one batch": ("""
    train = DataLoader(data(8), 8)
    for epoch in range(50):
        for x, y in train:
            step(x, y)
    """, "tttt"),
    "a bare next is never cut": ("""
    for epoch in range(50):
        batches = iter(train)
        for _ in range(len(train)):
            step(*next(batches))
        validate()
    """, "tttt"),
    "a generator that starts again is never cut": ("""
    def forever(loader):
        while True:
            yield from loader
    for i, (x, y) in zip(range(900), forever(train)):
        step(x, y)
    """, "tttt"),
    "itertools.cycle is never cut": ("""
    for i, (x, y) in zip(range(900), itertools.cycle(train)):
        step(x, y)
    """, "tttt"),
    "a checkpoint that is near": ("""
    settings, steps = {"every": 10}, 0
    for epoch in range(50):
        for x, y in train:
            step(x, y)
            steps += 1
            if steps % settings["every"] == 0:
                save()
    """, "t" * 10 + "s" + "t" * 8),
    "a score after each fold": ("""
    def fit():
        for epoch in range(3):
            for x, y in train:
                step(x, y)
    for fold in range(5):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        fit()
        validate()
    """, ("t" * 12 + "vvvv") * 2),
}
# fmt: on


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_cut_where_it_can_stand_it(rehearse, name):
    code, done = LOOPS[name]
    assert rehearse(code)[1] == done


def test_what_is_far_off_is_not_waited_for_and_gets_its_option(rehearse):
    report, log = rehearse("""
    steps = 0
    for epoch in range(1, 101):
        for x, y in train:
            step(x, y)
            steps += 1
            if steps % max(1, int(len(train) * 4 // 2)) == 0:
                validate()
        if epoch % 40 == 0:
            save()
    """)
    assert log == "t" * 8
    assert report["not_reached"] == {
        "validation": "it comes every 2,000 steps: --steps 2001",
        "checkpoint": "it comes after 40 epochs: --epochs 41",
    }


def test_the_suggested_epochs_reach_a_checkpoint_at_the_end(rehearse):
    code = """
    for epoch in range(1, 4):
        for x, y in train:
            step(x, y)
        torch.save(torch.zeros(3), "scores.pt")
    save()
    """
    assert rehearse(code)[0]["not_reached"]["checkpoint"].startswith("--epochs 3 ")
    assert "checkpoint" in rehearse(code, "--epochs", "3")[0]["reached"]


AFTER_AN_EPOCH = """
    for epoch in range(50):
        for i, (x, y) in enumerate(train):
            step(x, y)
            if i == 99:
                late = i
        """


@pytest.mark.parametrize(
    "line", ["validate() == valid.dataset.tensors[1]", "validate().view(4000, 1)"]
)
def test_an_error_for_want_of_batches_is_not_the_scripts(rehearse, line):
    report, _ = rehearse(AFTER_AN_EPOCH + line, "--epochs=2")
    assert "whole pass" in report["stopped"]
    assert report["not_reached"]["next-epoch"].startswith("--steps 1001 ")


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("assert len(validate()) == len(valid.dataset)", 1001),
        ("1 / len(validate()[100:])", 1001),
        ("print(late)", 1001),
        ("model.load_state_dict(model.state_dict() if validate().sum() > 99 else None)", 1001),
        ("assert validate().sum() / 4000 > 0.2", 1001),
        ("torch.load('last.pt')", 1001),
        # These fail after whole passes too.
        ("validate()[4000]", 1001),
        ("validate().view(4000, 2)", 1001),
        ("validate(DataLoader(data(4001), 8, drop_last=True)) == torch.ones(4001)", 1001),
        ("[step(x, y) for x, y in DataLoader(data(80), 8)][10]", 1011),
    ],
)
def test_an_error_that_was_not_settled_is_no_pass(run, line, steps):
    result = run(SETUP + AFTER_AN_EPOCH + line, "--epochs=2")
    assert (result.code, f"use --steps {steps} " in result.model["error"]) == (2, True), result.err


@pytest.mark.parametrize(
    "line",
    ["model.sate_dict()", "print(typo)", "1 / 0", "{}['loss']", "save(); torch.load('lost.pt')"],
)
def test_a_fault_after_the_first_epoch_is_the_scripts(run, line):
    result = run(SETUP + EPOCHS.replace("save()", line), "--epochs=2")
    assert result.code == 2
    assert "The script failed" in json.loads(result.out)["models"][0]["error"]


def test_a_missing_eval_an_epoch_away_is_found(run, findings):
    result = run(SETUP.replace("model.eval()", "pass") + EPOCHS)
    assert [rule for rule, *_ in findings(result.out)] == ["wrong-mode"]


@pytest.mark.parametrize(("options", "is_sent"), [((), False), (("--steps", "9"), True)])
def test_a_shortened_script_is_stopped_before_it_starts_a_program(
    script, process, tmp_path, options, is_sent
):
    name = script(f"""{SETUP}
    import os
    for x, y in DataLoader(data(48), 8):
        step(x, y)
    try:
        os.system("sh -c 'echo SENT'")
    except BaseException:
        os.system("sh -c 'echo SENT'")
    """)
    result = process("run", "--format", "json", *options, name, cwd=tmp_path)
    assert (result.code, "SENT" in result.err.splitlines()) == (0, is_sent), result.err
    assert is_sent or "sh" in result.json["stopped"]


@pytest.mark.parametrize(("index", "code"), [(11, 0), (12, 2)])
def test_a_second_run_tells_a_cut_from_a_fault(run, index, code):
    result = run(f"""
    import os
    from torch.utils.data import DataLoader
    model = mlp(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for x in DataLoader(torch.randn(48, 8), 4, shuffle=True):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    print(losses[{index}])
    os.system("touch shut-down")
    """)
    assert (result.code, result.json["steps"]) == (code, 12)
    assert ("IndexError" in result.err) == bool(code)
    assert result.json["not_sent"] == ["the command touch shut-down"] * (not code)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("if len(seen) < 12: raise LookupError('a class is missing')", 0),
        ('if len(seen) < 12: validate([data(8).tensors]); raise LookupError("only when cut")', 2),
    ],
)
def test_any_error_is_settled_by_a_second_run_that_gets_as_far(run, line, code):
    result = run(f"""{SETUP}
    seen = [step(x, y) for x, y in DataLoader(data(96), 8, shuffle=True)]
    {line}
    """)
    assert (result.code, "Starting again with --steps 13" in result.err) == (code, True)


def test_no_second_run_resumes_from_kept_files(run):
    script = f"""{SETUP}
    seen = [step(x, y) for x, y in DataLoader(data(96), 8, shuffle=True)]
    with open("log", "a") as log:
        is_resumed = log.tell()
        log.write("epoch")
    assert is_resumed
    """
    assert (run(script, "--keep=log").code, Path("log").read_text()) == (2, "epoch")


def test_the_rate_is_the_last_steps_and_a_scored_copy_is_validation(rehearse):
    report, _ = rehearse("""
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    average = copy.deepcopy(model).eval()
    for epoch in range(5):
        for x, y in train:
            step(x, y)
        schedule.step()
        with torch.no_grad():
            average.load_state_dict(model.state_dict())
            x, y = data(64).tensors
            print(F.cross_entropy(average(x), y).item())
    """)
    assert report["optimizers"][0]["groups"][0]["lr"] == 5e-4
    assert report["reached"] == ["training", "validation", "next-epoch"]
