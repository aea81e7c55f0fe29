"""Everyday mistakes and their look-alikes, from recordings and from real trainings."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import layerwatch
from benchmarks.detection.data import digits
from tests.support.histories import sync
from tests.support.language import CLASSES, Language, ids, next_token_loss
from tests.support.servers import command
from tests.support.training import ROOT, Apply, Residual, batch, finish, mlp, script, sgd, train


def rules_of(alerts):
    warnings = [alert for alert in alerts if alert["severity"] != "info"]
    return [each["rule"] for alert in warnings for each in (alert["cause"], *alert["effects"])]


def test_recordings_of_other_peoples_code(server, client, tmp_path):
    with tarfile.open(Path(__file__).with_name("recordings.tar.xz")) as archive:
        archive.extractall(tmp_path / "recorded", filter="data")
    sync(tmp_path / "recorded", server.address, tmp_path / "copy")
    runs = client.runs(project="recorded")
    found = {run["name"]: (run["tags"][0], rules_of(client.alerts(run["id"]))) for run in runs}
    assert len(found) == 18
    assert {n: x for n, x in found.items() if x[0] not in (x[1] or ["healthy"])} == {}


def test_trls_fused_loss_has_its_labels_read(server, client):
    source = """
        import sys
        from benchmarks.mistakes.catalogue import SETUPS
        print(SETUPS["TRL: labels shifted in the dataset too"].run(0, 22, server=sys.argv[1]))
    """
    run = finish(script(source, server.address))[0].split()[-1]
    assert rules_of(client.alerts(run)) == ["label_offset"]
    assert len(client.records(run, kind="signal", tensor="loss")) == 22


@pytest.mark.full
@pytest.mark.timeout(3000)
def test_the_benchmark_meets_its_targets():
    source = "import runpy; runpy.run_module('benchmarks.mistakes', None, '__main__', True)"
    lines = finish(script(source, cwd=ROOT), seconds=3000)[0].splitlines()
    shares = {
        x.split("|")[1]: int(x.split("|")[4].split("%")[0])
        for x in lines
        if "% (" in x and x[0] == "|"
    }
    assert shares[" mistakes with a warning that names the cause "] >= 85
    assert shares[" healthy set-ups with a warning "] == 0, lines


def classify(
    watch, model, steps, loss=functional.cross_entropy, before=lambda step: None, rate=1e-2
):
    images, labels = digits()
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), rate)) as run:
        for step in range(steps):
            before(step)
            chosen = torch.randint(
                len(images), (32,), generator=torch.Generator().manual_seed(step)
            )
            optimizer.zero_grad()
            loss(model(images[chosen].flatten(1)), labels[chosen]).backward()
            optimizer.step()
    return run.id


def classifier(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10), *last)


def test_a_spike_in_a_loss_that_nobody_logs(watch, client):
    steps = iter(range(200))
    run = classify(
        watch,
        classifier(),
        200,
        lambda x, y: functional.cross_entropy(x, (y + (next(steps) == 153)) % 10),
    )
    (alert,) = client.alerts(run)
    assert (alert["rule"], alert["step"], alert["plot"]["kind"]) == ("loss_spike", 153, "signal")


def test_validation_without_eval_is_a_note(watch, client):
    model = classifier()
    run = classify(
        watch,
        model,
        45,
        before=torch.no_grad()(lambda n: n % 20 == 19 and model(batch(n, (8, 64)))),
    )
    (alert,) = client.alerts(run)
    assert (alert["rule"], alert["severity"]) == ("random_validation", "info")
    assert "model.eval()" in alert["message"]


def test_a_model_that_ends_in_probabilities_has_no_gradient_spike(watch, client):
    model = classifier(nn.Softmax(1))
    steps = iter(range(300))

    def loss(p, y):
        # One row's label is the class that the model finds least likely.
        is_odd = torch.arange(32) == (0 if next(steps) == 250 else -1)
        return functional.nll_loss(p.log(), y.where(~is_odd, p.argmin(1)))

    run = classify(watch, model, 300, loss)
    largest = [r["l2"] for r in client.records(run, layer="4", kind="grad_output")]
    assert max(largest[25:]) > 30 * max(largest[:25])
    assert "gradient_spike" not in rules_of(client.alerts(run))


def test_a_weight_that_returns_from_pruning_has_not_grown(watch, client):
    torch.manual_seed(0)
    model = mlp()
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 1e-2)) as run:
        for step in range(200):
            if step == 65:
                prune.l1_unstructured(model[0], "weight", 0.3)
            if step == 145:
                prune.remove(model[0], "weight")
            optimizer.zero_grad()
            functional.cross_entropy(
                model(x := batch(step, (32, 8))), x[:, :4].argmax(1)
            ).backward()
            optimizer.step()
    assert client.alerts(run.id) == []


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (10, ["weight_jump"])])
def test_a_target_network_may_be_synced_and_not_rescaled(watch, client, factor, expected):
    torch.manual_seed(0)
    model = nn.ModuleDict({"online": mlp(), "target": mlp().requires_grad_(False)})
    with watch(model, optimizer := torch.optim.Adam(model.online.parameters(), 1e-2)) as run:
        for step in range(150):
            with torch.no_grad():
                model.target(x := batch(step, (32, 8)))
            optimizer.zero_grad()
            functional.cross_entropy(model.online(x), x[:, :4].argmax(1)).backward()
            optimizer.step()
            if step == 123:
                model.target.load_state_dict(
                    {n: factor * w for n, w in model.online.state_dict().items()}
                )
    assert rules_of(client.alerts(run.id)) == expected


def test_a_sequences_length_is_no_number_of_classes(watch, client):
    """The model returns each token's log-probability, whose mean is that of guessing by chance."""
    model = nn.Sequential(mlp(), Apply(lambda x: x.tanh() / 100 - torch.tensor(4.0).log()))
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 1e-3)) as run:
        for step in range(130):
            optimizer.zero_grad()
            (loss := -(model(batch(step)) * (1 + batch(-step, (6, 4)) / 5)).mean()).backward()
            optimizer.step()
            run.log(loss=loss)
    assert "stalled_loss" not in rules_of(client.alerts(run.id))


def test_coverage_says_what_would_supply_the_data(watch, client, server):
    with watch(model := Residual(), boundaries=False) as bare:
        train(model, sgd(model), 2)
    with watch(model, optimizer := sgd(model)) as whole:
        functional.mse_loss(model(batch()), batch()[:, :4]).backward()
        optimizer.step()
        whole.log(val_loss=1.0)
    assert {each["status"] for each in client.coverage(whole.id)} == {"working"}
    lacking = {each["group"]: each["remedy"] for each in client.coverage(bare.id) if each["remedy"]}
    assert lacking.keys() == {
        "single steps",
        "updates",
        "loss",
        "validation",
        "objective",
        "schedule and timing",
    }
    assert "watch(model, optimizer)" in lacking["updates"]
    assert "run.log(loss=loss)" in " ".join(
        command("layerwatch", "show", bare.id, "--url", server.url).stdout.split()
    )
    findings = json.loads(
        command("layerwatch", "doctor", bare.id, "--json", "--url", server.url).stdout
    )
    assert [x["status"] for x in findings if "boundaries=False" in x["detail"]] == ["note"]


class Labelled(Language):
    """Takes its labels as a model of Transformers does."""

    def forward(self, input_ids, labels):
        return super().forward(input_ids)


def train_on_labels(watch, labels_of, is_given=True, **options):
    model = Labelled() if is_given else Language()
    with watch(model, optimizer := sgd(model)) as run:
        for step in range(32):
            # Token 0 is the padding, and token 1 may end a text.
            is_padding = torch.arange(16) > torch.arange(4, 12)[:, None]
            rows, labels = labels_of(ids(step).clamp(min=2).masked_fill(is_padding, 0))
            optimizer.zero_grad()
            next_token_loss(
                model(rows, labels) if is_given else model(rows), labels, **options
            ).backward()
            optimizer.step()
    return run.id


@pytest.mark.parametrize(
    ("is_given", "reduction"), [(True, "mean"), (True, "sum"), (False, "mean")]
)
def test_labels_that_are_all_ignored(watch, client, is_given, reduction):
    ignored = lambda rows: (rows, torch.full_like(rows, -100))  # noqa: E731
    (alert,) = client.alerts(train_on_labels(watch, ignored, is_given, reduction=reduction))
    assert alert["rule"] == "no_labels"


@pytest.mark.parametrize(("end", "expected"), [(0, [("no_end_token", "info")]), (1, [])])
def test_an_end_token_that_is_masked_with_the_padding(watch, client, end, expected):
    def labels_of(rows):
        rows[torch.arange(8), torch.arange(4, 12)] = end
        return rows, rows.masked_fill(rows == 0, -100)

    alerts = client.alerts(train_on_labels(watch, labels_of))
    assert [(alert["rule"], alert["severity"]) for alert in alerts] == expected


def test_rules_and_indentation_are_no_padding(watch, client):
    def labels_of(_):
        rows = ids(next(steps)).clamp(min=2)
        rows[0, 2:], rows[1, :14] = 1, 0
        return rows, rows

    steps = iter(range(100))
    run = train_on_labels(watch, labels_of)
    assert {r["max"] for r in client.records(run, kind="signal", tensor="padding_share")} == {0}


def test_a_short_row_does_not_make_an_encoder_causal(watch, client):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    with watch(layer, optimizer := sgd(layer), every=1) as run:
        for length in range(4, 17):
            is_padding = (torch.arange(16) >= length).expand(2, -1)
            layer(batch(length, (2, 16, 8)), src_key_padding_mask=is_padding).sum().backward()
            optimizer.step()
    assert {r["mean"] for r in client.records(run.id, tensor="attention_ahead")} == {1}


class Graphs(nn.Linear):
    def forward(self, x, edges):
        return super().forward(x.index_add(0, edges[0], x[edges[1]]))


@pytest.mark.parametrize(("graphs", "is_shifted"), [(3, False), (16, True)])
def test_edges_shrink_with_a_short_batch(watch, client, graphs, is_shifted):
    model, ring = Graphs(8, 4), torch.stack([torch.arange(20), torch.arange(20).roll(1)])
    with watch(model, optimizer := sgd(model)) as run:
        for step in range(130):
            count = graphs if step == 120 else 16
            edges = torch.cat([ring + 20 * n for n in range(count)], 1)
            edges = edges // 5 if is_shifted and step == 120 else edges
            optimizer.zero_grad()
            model(batch(step, (20 * count, 8)), edges).square().mean().backward()
            optimizer.step()
    assert ("odd_input" in rules_of(client.alerts(run.id))) == is_shifted


@pytest.mark.parametrize(("size", "expected"), [(32, 90), (16, 157)])
def test_a_loss_has_stalled_only_after_enough_labels(watch, client, size, expected):
    model = classifier()
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 1e-3)) as run:
        for step in range(170):
            optimizer.zero_grad()
            logits = model(batch(step, (size, 64)))
            functional.cross_entropy(logits, torch.randint(10, (size,))).backward()
            optimizer.step()
    assert [(x["rule"], x["step"]) for x in client.alerts(run.id)] == [("stalled_loss", expected)]


def test_logits_behind_other_operators_are_no_wrong_sign(watch, client):
    model = classifier(Apply(lambda x: x + 1))
    (alert,) = client.alerts(classify(watch, model, 22, functional.nll_loss))
    assert "wants log-probabilities" in alert["message"]


class Translator(nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        self.tokens, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.inner = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.mask = self.inner.generate_square_subsequent_mask(16) if is_masked else None

    def forward(self, src, tgt):
        return self.head(self.inner(self.tokens(src), self.tokens(tgt), tgt_mask=self.mask))


@pytest.mark.parametrize(
    ("is_masked", "offset", "expected", "problems"),
    [
        (True, 1, [], []),
        (False, 1, ["no_causal_mask"], ["future_leak"]),
        (True, 0, ["label_offset"], ["label_offset"]),
    ],
)
def test_a_decoders_labels_follow_its_own_input(
    watch, client, is_masked, offset, expected, problems
):
    model = Translator(is_masked)
    with watch(model, optimizer := sgd(model)) as run:
        for step in range(32):
            optimizer.zero_grad()
            rows = ids(step)
            next_token_loss(model(rows.flip(1), rows), rows, offset).backward()
            optimizer.step()
    assert [alert["rule"] for alert in client.alerts(run.id)] == expected
    assert rules_of(client.alerts(run.id)) == expected
    report = layerwatch.check_model(
        model, (rows.flip(1), rows), loss=lambda x: next_token_loss(x, rows, offset), quiet=True
    )
    assert [each.kind for each in report.problems] == problems


@pytest.mark.parametrize(("steps", "expected"), [(200, []), (370, ["hasty_schedule"])])
def test_three_drops_that_are_meant_for_epochs(watch, client, steps, expected):
    model = mlp()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer := sgd(model), [30, 60, 90])
    with watch(model, optimizer) as run:
        for step in range(steps):
            optimizer.zero_grad()
            functional.mse_loss(model(x := batch(step, (32, 8))), x[:, :4].sin()).backward()
            optimizer.step()
            schedule.step()
    assert [alert["rule"] for alert in client.alerts(run.id)] == expected


def test_a_skipped_step_is_not_blamed_for_a_later_one(watch, client):
    model = mlp()
    with watch(model, optimizer := sgd(model), skip_bad_steps=True) as run:
        for step in range(130):
            targets = (x := batch(step, (32, 8)))[:, :4].clone()
            targets[4] += {77: 1e5, 113: torch.nan}.get(step, 0)
            optimizer.zero_grad()
            functional.mse_loss(model(x), targets).backward()
            optimizer.step()
    found = [(alert["rule"], alert["step"]) for alert in client.alerts(run.id)]
    assert sorted(found) == [("explosion", 77), ("non_finite", 113)]


def test_a_model_that_returns_only_its_loss_lacks_its_labels(watch, client):
    class LossOnly(Language):
        def forward(self, idx):
            return next_token_loss(super().forward(idx), idx)

    with watch(model := LossOnly(), optimizer := sgd(model)) as run:
        model(ids()).backward()
        optimizer.step()
    assert {x["group"]: x["status"] for x in client.coverage(run.id)}["labels"] == "lacking"


def test_unscaled_inputs_are_found_without_the_layers_gradients(watch, client):
    model = classifier()
    with watch(model, optimizer := sgd(model), kinds=["input", "output", "param"]) as run:
        train(model, optimizer, 2, inputs=lambda step: 255 * digits()[0][:32].flatten(1))
    assert "poor_initialization" in rules_of(client.alerts(run.id))
