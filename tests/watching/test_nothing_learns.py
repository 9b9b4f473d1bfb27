"""Runs that once passed, or were given a false cause."""

import json
from pathlib import Path

import jsonschema
import pytest

SCHEMA = json.loads((Path(__file__).parents[2] / "docs/schema.json").read_text())
LOOP = """
    model, other = Net(), nn.Linear(4, 4).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    for step, (x, y) in enumerate(batches(), 1):
        optimizer.zero_grad()
        {data}
        out = model(x){at_call}
        {output}
        loss = F.cross_entropy(out, y){at_loss}
        {loss}
        {backward}
        {step}
"""
PLAIN = dict.fromkeys(("data", "output", "loss", "at_call", "at_loss"), "")
PLAIN |= {"backward": "loss.backward()", "step": "optimizer.step()"}
SCALED = {
    "backward": "scaler.scale(loss).backward()",
    "step": "scaler.step(optimizer); scaler.update()",
}
HERE = "  # here"
DETACHED, NO_UPDATE, NON_FINITE = "detached-parameter", "no-update", "non-finite-loss"

# name: the parts of the loop, the rule, and words of the cause
ERRORS = {
    "a Variable": (
        {"loss": "loss = torch.autograd.Variable(loss, requires_grad=True)" + HERE},
        DETACHED, "cuts the graph"),
    "a Parameter": ({"loss": "loss = nn.Parameter(loss)" + HERE}, DETACHED, "cuts the graph"),
    "a copy": (
        {"loss": "loss = loss.clone().detach().requires_grad_()" + HERE}, DETACHED, "cuts the"),
    "numpy": (
        {"output": "out = other(torch.tensor(out.detach().numpy() * 2)).requires_grad_()" + HERE},
        DETACHED, "cuts the graph"),
    "a number, beside an accuracy": (
        {"output": "(out.argmax(1) == y).float().mean().item()",
         "loss": "loss = torch.tensor(float(loss) + 1, requires_grad=True)" + HERE},
        DETACHED, "through .item()"),
    "a constructor that cannot be seen": (
        {"output": "(out.argmax(1) == y).float().mean().item()",
         "backward": "torch.FloatTensor([loss]).requires_grad_().backward()" + HERE},
        DETACHED, "gradient"),
    "times zero": ({"loss": "loss = loss * 0.0" + HERE}, NO_UPDATE, "mul on this line"),
    "a mask of zeros": ({"output": "out = out * (y < 0)[:, None]" + HERE}, NO_UPDATE, "zero"),
    "two steps": (
        {**SCALED, "step": SCALED["step"] + "\n        optimizer.step()" + HERE},
        NO_UPDATE, "same gradients twice"),
    "NaN without a gradient": (
        {"loss": "loss = loss + x.log().mean()" + HERE}, NON_FINITE, "result of log"),
    "the root of zero": (
        {"loss": "loss = loss + (out - out.detach()).square().sum().sqrt()" + HERE},
        NON_FINITE, "gradient is NaN in step 1. It first shows in the gradient of sqrt"),
    "no labels in one batch": (
        {"data": "y = y * 0 - 100 if step == 3 else y", "at_loss": HERE},
        NON_FINITE, "NaN in step 3. It first shows in the result of cross_entropy"),
    "NaN in the data": (
        {"data": "x[0, 0] = torch.nan if step == 2 else 0", "at_call": HERE},
        NON_FINITE, "in step 2. It is already in the inputs"),
    "every step is skipped": (
        {**SCALED, "output": "out = out.log()" + HERE}, NON_FINITE, "in every step"),
}  # fmt: skip
FINE = {
    "a batch that the script drops": {
        "loss": "loss = loss * (torch.nan if step == 2 else 1)",
        "step": "loss.isfinite() and optimizer.step()",
    },
    "gradients that the script mends": {
        "loss": "loss = loss + (out[0] * 0).sum().sqrt()",
        "step": "[p.grad.nan_to_num_(0.1) for p in model.parameters()]; optimizer.step()",
    },
    "an infinite mask": {
        "output": "out = torch.cat([out, out[:, :1] - torch.inf], 1).log_softmax(1)"
    },
    "one step with nothing to learn": {"loss": "loss = loss * (step > 1)"},
    "two passes, as in SAM": {
        "step": "optimizer.step(); model.zero_grad(); model(x).sum().backward(); optimizer.step()"
    },
}


@pytest.mark.parametrize("name", ERRORS)
def test_it_is_an_error_on_the_line_that_causes_it(run, findings, name):
    parts, rule, words = ERRORS[name]
    result = run(LOOP.format(**PLAIN | parts))
    assert (result.code, findings(result.out)) == (1, [(rule, "error", True)]), result.err
    assert words in result.out


@pytest.mark.parametrize("name", FINE)
def test_what_looks_alike_is_fine(run, findings, name):
    result = run(LOOP.format(**PLAIN | FINE[name]))
    assert (result.code, findings(result.out)) == (0, []), result.err


def test_the_json_follows_the_schema(run):
    jsonschema.validate(run(LOOP.format(**PLAIN | ERRORS["times zero"][0])).json, SCHEMA)


def test_nan_inside_a_model_names_its_call(run):
    code = LOOP.format(**PLAIN).replace("Net(),", "nn.Sequential(Net(), Log()),")
    (finding,) = run("\n    class Log(nn.Module): forward = lambda _, x: x.log()" + code).model[
        "findings"
    ]
    assert (finding["rule"], finding["subjects"]) == (NON_FINITE, ["1"])


@pytest.mark.parametrize("cut", ["out.detach()", "torch.autograd.Variable(out)"])
def test_a_cut_between_two_models_is_not_the_optimizers_fault(run, findings, cut):
    code = LOOP.format(**PLAIN | {"output": f"out = other({cut})" + HERE})
    result = run(code.replace(".requires_grad_(False)", ""))
    assert [each for each in findings(result.out) if each[1] != "note"] == [
        (DETACHED, "error", True)
    ]


TWO_MODELS = """
    class Head(nn.Linear):
        def forward(self, h):
            return super().forward({inside}){at_inside}
    body, head = Net(), Head(4, 4)
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], lr=0.1)
    for x, y in batches():
        optimizer.zero_grad()
        h = body(x) * 5
        F.cross_entropy(head({between}), y).backward(){at_between}
        optimizer.step()
"""
JOINED = {"inside": "h", "between": "h", "at_inside": "", "at_between": ""}


@pytest.mark.parametrize(
    "parts",
    [
        {"between": "h.sign()", "at_between": HERE},
        {"between": "torch.floor(h) / 5", "at_between": HERE},
        {"inside": "h.round()", "at_inside": HERE},
    ],
)
def test_a_step_function_between_two_models_starves_the_first(run, findings, parts):
    result = run(TWO_MODELS.format(**JOINED | parts))
    assert (result.code, findings(result.out)) == (1, [(NO_UPDATE, "error", True)]), result.err
    assert "slope of zero" in result.out and "body.0.weight" in result.out


@pytest.mark.parametrize(
    "between",
    ["h + (h.round() - h).detach()", "h.sign() * h.abs().sqrt()", "h * 0 + (h.round() > 0)"],
)
def test_a_step_function_that_is_not_the_only_way_is_fine(run, findings, between):
    """The last is a term that is switched off at first, as a discriminator's often is."""
    result = run(TWO_MODELS.format(**JOINED | {"between": between}))
    assert (result.code, findings(result.out)) == (0, []), result.err


def test_forward_called_by_name_gives_its_own_input_to_the_experiments(run):
    code = LOOP.format(**PLAIN).replace("model(x)", "model.forward(x)")
    layers = "nn.Sequential(nn.Linear(8, 32), nn.Softmax(0), nn.Linear(32, 4)),"
    (finding,) = run(code.replace("Net(),", layers)).model["findings"]
    assert (finding["rule"], finding["subjects"]) == ("batch-mixing", ["1"])


@pytest.mark.parametrize("call", ["forward(x)", "forward(x, scale=2.0)"])
def test_forward_called_by_name_may_assign_to_its_argument(run, call):
    (finding,) = run(f"""
    class Flat(nn.Sequential):
        def forward(self, x, **options):
            x = x.view(-1, 8) * options.get("scale", 1)
            return super().forward(x)
    model = Flat(nn.Linear(8, 32), nn.Softmax(0), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        optimizer.zero_grad()
        x = x.view(8, 2, 4)
        F.cross_entropy(model.{call}, y).backward()
        optimizer.step()
    """).model["findings"]
    assert (finding["rule"], finding["subjects"]) == ("batch-mixing", ["1"])


def test_training_in_another_thread_is_no_pass(run):
    result = run("""
    import threading
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in batches(2):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    thread = threading.Thread(target=train, args=[Net()])
    thread.start()
    thread.join()
    """)
    assert result.code == 2 and "another thread" in result.model["error"]


def test_a_probe_is_no_step_and_an_average_is_validated(run):
    result = run("""
    class Probing(Net):
        def __init__(self):
            super().__init__()
            self.width = self.body(torch.zeros(3, 8)).shape[1]
    template, model = Probing(), Probing()
    average = copy.deepcopy(model).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        with torch.no_grad():
            F.cross_entropy(average(x), y)
    """)
    trained, _ = result.json["models"]
    assert [call["inputs"][0]["shape"] for call in trained["calls"][:2]] == [[8, 8], [8, 8]]
    assert "No validation" not in result.out


LANGUAGE = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(30, {width}), nn.Linear({width}, 30)
            self.attention = nn.MultiheadAttention({width}, 2, batch_first={axis} == 0)
        def forward(self, ids):
            h, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask({length})
            return self.head(h + self.attention(h, h, h, attn_mask={mask})[0])
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for text in torch.randint(30, (9, 5, {length} + 1)):
        ids, labels = (part.movedim(0, {axis}) for part in (text[:, :-1], text[:, 1:]))
        optimizer.zero_grad()
        F.cross_entropy(model(ids).flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("axis", "length", "width"), [(1, 12, 16), (0, 64, 128), (0, 16, 16)])
def test_a_leak_is_found_in_its_layer_whatever_the_layout(run, axis, length, width):
    def found(mask):
        code = LANGUAGE.format(axis=axis, length=length, width=width, mask=mask)
        return [(each["rule"], each["subjects"]) for each in run(code).model["findings"]]

    assert (found("mask"), found("None")) == ([], [("future-leak", ["attention"])])


def test_samples_that_mix_along_the_second_axis(run):
    code = LANGUAGE.format(axis=1, length=12, width=16, mask="mask")
    findings = run(code.replace("head(h +", "head(h.mean(1, keepdim=True) +")).model["findings"]
    assert [(each["rule"], each["severity"]) for each in findings] == [("batch-mixing", "warning")]


def test_a_likelihood_that_is_written_by_hand_shows_a_causal_model(run):
    code = LANGUAGE.format(axis=0, length=12, width=16, mask=None).replace(
        "F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())",
        "model(ids).log_softmax(-1).gather(-1, labels[..., None]).mean().neg()",
    )
    assert [each["rule"] for each in run(code).model["findings"]] == ["future-leak"]


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_targets_of_a_regression_tell_the_batch_axis(run, batch_first):
    found = run(f"""
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][-1]
    model = Reader(5, 3, batch_first={batch_first})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(9, 12, 6, 5):
        optimizer.zero_grad()
        F.mse_loss(model(x), torch.randn(6, 3)).backward()
        optimizer.step()
    """).model["findings"]
    assert [each["rule"] for each in found] == ["batch-mixing"] * batch_first


def test_a_regression_that_goes_sample_by_sample_tells_no_axis(run):
    found = run("""
    model = nn.GRU(5, 3, batch_first=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(9, 4, 6, 5):
        optimizer.zero_grad()
        sum(F.mse_loss(each, torch.randn(6, 3)) for each in model(x)[0]).backward()
        optimizer.step()
    """).model["findings"]
    assert found == []
