"""Each bug gives one finding, on the line that is marked."""

import pytest

SGD = """
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
LOOP = """
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
MARKED_CALL = LOOP.replace(".backward()", ".backward()  # here")
KEEPING = SGD + """
    {start}
    def train():
        global total
        for x, y in batches():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            (loss / 2).backward()
            optimizer.step()
            {keep}  # here
    train()
"""  # fmt: skip
GAN = """
    generator, critic = mlp(8, 16, 8), mlp(8, 16, 1)
    g_optimizer = torch.optim.Adam(generator.parameters())
    c_optimizer = torch.optim.Adam(critic.parameters())
    for x, _ in batches():
        fake = generator(torch.randn(8, 8))
        c_optimizer.zero_grad()
        (critic(fake.detach()).mean() - critic(x).mean()).backward()
        c_optimizer.step()
        g_optimizer.zero_grad()
        (-critic(fake).mean()).backward()  # here
        g_optimizer.step()
"""

# name: the script, the rule, its level, and words of the cause
PLANTED = {
    "head left out": ("""
    model = Net()
    optimizer = torch.optim.AdamW(model.body.parameters())  # here
    """ + LOOP, "not-in-optimizer", "error", "AdamW was not given"),
    "head replaced": ("""
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())  # here
    model.head = nn.Linear(16, 4)
    """ + LOOP, "not-in-optimizer", "error", "replaced after"),
    "head replaced on a frozen body": ("""
    model = Net().requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(model.parameters())  # here
    model.head = nn.Linear(16, 4)
    """ + LOOP, "not-in-optimizer", "error", "replaced after"),
    "model built again": ("""
    optimizer = torch.optim.AdamW(Net().parameters())  # here
    model = Net()
    """ + LOOP, "not-in-optimizer", "error", "replaced after"),
    "the target is optimised": ("""
    model, target = mlp(8, 4), mlp(8, 4)
    optimizer = torch.optim.AdamW(target.parameters())  # here
    for x, _ in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), target(x).detach()).backward()
        optimizer.step()
    """, "not-in-optimizer", "error", "another model"),
    "left out of an update by hand": ("""
    model = Net()
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()  # here
        for p in model.body.parameters():
            p.data -= 0.001 * p.grad
    """, "not-in-optimizer", "error", "own update skips"),
    "a temperature left out": ("""
    model, temperature = Net(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW(model.parameters())  # here
    """ + LOOP.replace("(x)", "(x) / temperature"), "not-in-optimizer", "error", "not given"),
    "an encoder left out": ("""
    encoder, decoder = mlp(8, 4), Net().head
    model = lambda x: decoder(encoder(x).repeat(1, 4))
    optimizer = torch.optim.AdamW(decoder.parameters())  # here
    """ + LOOP, "not-in-optimizer", "error", "not given"),
    "a second critic left out": ("""
    first, second = mlp(8, 4), mlp(8, 4)
    lagging = copy.deepcopy(second)
    model = lambda x: first(x) + second(x) + lagging(x).detach()
    optimizer = torch.optim.AdamW(first.parameters())  # here
    """ + LOOP, "not-in-optimizer", "error", "not given"),
    "both optimizers hold the critic": (
        GAN.replace("# here", "").replace("generator.parameters())", "critic.parameters()) # here"),
        "not-in-optimizer", "error", "same parameters"),
    "a target network that is not detached": ("""
    model = mlp(8, 4)
    lagging = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters())
    """ + MARKED_CALL.replace("model(x)", "model(x) - 0.9 * lagging(x)"),
        "not-in-optimizer", "note", "no optimizer holds"),
    "the weights of a loss left out": (SGD.replace("0.1)", "0.1)  # here") + """
    class CentreLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = nn.Parameter(torch.randn(4, 4))
        def forward(self, features, y):
            return F.mse_loss(features, self.centres[y])
    criterion = CentreLoss()
    """ + LOOP.replace("F.cross_entropy", "criterion"), "not-in-optimizer", "error", "not given"),
    "perceptual loss": (SGD + """
    class PerceptualLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = mlp(4, 8)
        def forward(self, a, b):
            return F.mse_loss(self.features(a), self.features(b))  # here
    criterion = PerceptualLoss()
    for x, _ in batches():
        optimizer.zero_grad()
        criterion(model(x), x[:, :4]).backward()
        optimizer.step()
    """, "not-in-optimizer", "note", "no optimizer holds"),
    "no zero_grad": (SGD + MARKED_CALL.replace("optimizer.zero_grad()", ""),
        "stale-gradient", "error", "not cleared"),
    "no zero_grad, by hand": ("""
    model = Net()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # here
        for p in model.parameters():
            p.data -= 0.1 * p.grad
    """, "stale-gradient", "error", "not cleared"),
    "the wrong optimizer is cleared": (GAN.replace("g_optimizer.zero", "c_optimizer.zero"),
        "stale-gradient", "error", "not cleared"),
    **{
        f"cleared before the step, set_to_none={to_none}": (f"""
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.zero_grad(set_to_none={to_none})  # here
        optimizer.step()
    """, "no-update", "error", "between backward")
        for to_none in (True, False)
    },
    "cleared while accumulating": (SGD + """
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()  # here
        F.cross_entropy(model(x), y).backward()
        if step % 3 == 0:
            optimizer.step()
    """, "no-update", "warning", "only its last batch"),
    "the wrong optimizer steps": (GAN.replace("g_optimizer.step", "c_optimizer.step"),
        "no-update", "error", "never called"),
    "the step is outside the loop": (
        SGD + LOOP.replace("    optimizer.step()", "optimizer.step()  # here"),
        "no-update", "error", "never got to this line"),
    "the step comes before backward": (SGD + """
    for x, y in batches():
        optimizer.zero_grad()  # here
        optimizer.step()
        F.cross_entropy(model(x), y).backward()
    """, "no-update", "error", "between backward"),
    "no step": (SGD + MARKED_CALL.replace("optimizer.step()", ""),
        "no-update", "error", "never called"),
    "the generator never steps": (GAN.replace("g_optimizer.step()", ""),
        "no-update", "error", "never called"),
    "no backward": (SGD + LOOP.replace(".backward()", "").replace(".step()", ".step()  # here"),
        "no-update", "error", "no backward"),
    "all frozen": ("""
    model = mlp(8, 4).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # here
    """ + LOOP.replace("(x)", "(x.requires_grad_())"), "no-update", "error", "is trainable"),
    "rate of zero": (SGD.replace("0.1)", "0.0)  # here") + LOOP, "no-update", "error", "is zero"),
    "lost in bfloat16": ("""
    model = mlp(8, 16, 4).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)  # here
    """ + LOOP.replace("(x)", "(x.bfloat16())"), "no-update", "warning", "rounding"),
    "no train() after validation": (SGD + """
    for x, y in batches():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)  # here
        loss.backward()
        optimizer.step()
        model.eval()
    """, "wrong-mode", "warning", "trained in eval mode"),
    "a part left in eval": (SGD + "\n    model.body.eval()" + MARKED_CALL,
        "wrong-mode", "warning", "Net.body is being trained"),
    "no eval() before validation": (SGD + LOOP + """
        with torch.no_grad():
            scores = model(x)  # here
            print((scores.argmax(1) == y).sum())
    """, "wrong-mode", "warning", "runs in train mode"),
    "a sum of losses": (KEEPING.format(start="total = 0", keep="total += loss"),
        "graph-retained", "warning", "`total`"),
    "a sum on the model": (KEEPING.format(start="model.sum = 0", keep="model.sum += loss"),
        "graph-retained", "warning", "`model.sum`"),
    "a list of losses": (KEEPING.format(start="history = []", keep="history.append(loss)"),
        "graph-retained", "warning", "`history`"),
    "detached in the script": (SGD + """
    for x, y in batches():
        optimizer.zero_grad()
        features = model.body(x).detach()  # here
        F.cross_entropy(model.head(features), y).backward()
        optimizer.step()
    """, "detached-parameter", "error", "cuts the graph"),
    "the fake is detached twice": (GAN.replace("critic(fake)", "critic(fake.detach())"),
        "detached-parameter", "error", "cuts the graph"),
    "a loss made anew": (SGD + """
    for x, y in batches():
        optimizer.zero_grad()
        loss = torch.tensor(F.cross_entropy(model(x), y).item(), requires_grad=True)  # here
        loss.backward()
        optimizer.step()
    """, "detached-parameter", "error", "not differentiable"),
    "under no_grad": ("""
    class Cut(Net):
        def forward(self, x):
            with torch.no_grad():  # here
                x = self.body(x)
            return self.head(x)
    model = Cut()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP, "detached-parameter", "error", "no_grad"),
    "a head that the loss ignores": ("""
    class Two(Net):
        def __init__(self):
            super().__init__()
            self.aux = nn.Linear(8, 4)
        def forward(self, x):
            return super().forward(x), self.aux(x)
    model = Two()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + MARKED_CALL.replace("(x)", "(x)[0]"), "detached-parameter", "error", "does not depend"),
    "a layer that nothing calls": ("""
    class Spare(Net):
        def __init__(self):
            super().__init__()
            self.spare = nn.Linear(8, 4)  # here
    model = Spare()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP, "unused-parameter", "error", "reads spare"),
    "a layer with the name of a function": ("""
    class Spare(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)  # here
        def forward(self, x):
            return super().forward(x / x.norm(dim=1, keepdim=True))
    model = Spare()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP, "unused-parameter", "error", "reads norm"),
    "a layer of a ModuleDict that forward leaves out": ("""
    class Parts(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"body": mlp(8, 4), "last": nn.LayerNorm(4)})  # here
        def forward(self, x):
            return self.parts.body(x)
    model = Parts()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP, "unused-parameter", "error", "reads parts.last"),
    "a plain tensor that forward never sees": ("""
    class Policy(Net):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(4, requires_grad=True)  # here
        def scores(self, x):
            return self.head(self.body(x)) * self.scale
    model = Policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP.replace("model(x)", "model.scores(x)"), "unregistered-parameter", "error", "scale"),
    "one column used on two lines": ("""
    model = mlp(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        value = model(x)
        loss = (value - y).square().mean()  # here
        loss = loss + (value - y).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """, "loss-broadcast", "warning", "8×8"),
    "softmax into cross-entropy": (SGD + MARKED_CALL.replace("(x)", "(x).softmax(1)"),
        "loss-input", "warning", "softmax"),
    "a column against a row": ("""
    model = mlp(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + MARKED_CALL.replace("F.cross_entropy(model(x), y)", "(model(x) - y).square().mean()"),
        "loss-broadcast", "warning", "8×8"),
    "no causal mask": ("""
    class Attention(nn.Module):  # here
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(8, 24)
        def forward(self, x):
            return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))
    model = nn.Sequential(nn.Embedding(20, 8), Attention(), nn.Linear(8, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in torch.randint(20, (9, 4, 13)):
        optimizer.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
    """, "future-leak", "warning", "later"),
    **{
        f"samples mix, called as {call}": (f"""
    class Centred(Net):  # here
        def forward(self, x):
            return self.head(self.body(x) - self.body(x).mean(0))
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.average = Centred(), Centred().requires_grad_(False)
        def predict(self, x):
            return self.net(x)
    model = {model}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP.replace("model(x)", call), "batch-mixing", "warning", "mix")
        for model, call in [("Centred()", "model.forward(x)"), ("Task()", "model.predict(x)")]
    },
    "a fault in stock layers": ("""
    model = nn.Sequential(nn.Linear(8, 4), nn.Softmax(0), nn.Linear(4, 4))  # here
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP, "batch-mixing", "warning", "mix"),
    "the average is the model": (SGD + "    ema_model = model  # here" + LOOP,
        "aliased-copy", "warning", "`ema_model` shares all its weights with `model`"),
    "the target shares the model's memory": (SGD + """
    target_net = Net()  # here
    target_net.load_state_dict(model.state_dict(), assign=True)
    """ + LOOP, "aliased-copy", "warning", "not a copy"),
    "layers in a list": ("""
    class Listed(Net):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(8, 8)]  # here
        def forward(self, x):
            return super().forward(self.layers[0](x))
    model = Listed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """ + LOOP, "unregistered-module", "error", "where torch does not look"),
}  # fmt: skip


@pytest.mark.parametrize("name", PLANTED)
def test_a_bug_gives_one_finding_on_its_line(run, findings, name):
    code, rule, level, words = PLANTED[name]
    result = run(code)
    assert findings(result.out) == [(rule, level, True)], result.err
    assert words in result.out
    assert result.code == (level == "error")
