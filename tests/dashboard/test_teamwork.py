"""Sweeps, incidents, reports, detectors and rules, as a team uses them."""

import re
import secrets

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from layerwatch._cli.demo.runs import NAN_STEP
from tests.support.servers import command, wait_for
from tests.support.sweeps import STEPS, loss_at, sweep
from tests.support.training import Experts, Residual, batch, sgd, train
from tests.support.wire import falling_loss, part

MARKUP = "</style></title><img src=x onerror=alert(1)><script>ran=1</script>"


def column(tab, title):
    titles = tab.locator("thead th").all_inner_texts()
    at = next(n for n, each in enumerate(titles) if each.startswith(title))
    return [each.strip() for each in tab.locator(f"tbody td:nth-child({at + 1})").all_inner_texts()]


def runs_in(tab):
    return tab.locator("tbody tr td:nth-child(2) a").all_text_contents()


def search(tab, text):
    tab.get_by_label("Filter").fill(text)
    tab.keyboard.press("Enter")
    return runs_in(tab.settled())


def test_a_sweep_is_ranked_and_its_runs_are_changed(tab, server, connect, client):
    project, ids = sweep(connect)
    tab.open(server, f"?project={project}")
    assert (column(tab, "lr")[0], column(tab, "seed")[0]) == ("0.03", "2")
    expect(tab.locator("thead")).not_to_contain_text("model")
    tab.choose("Column", value="best.val_loss")
    tab.press_button("best val_loss")
    assert column(tab, "best val_loss")[:4] == ["0.03", "0.04", "0.05", "0.1"]
    assert search(tab, "loss < 0.06") == ["trial-8"]

    tab.get_by_label("Pick trial-8").check()
    tab.settled().get_by_label("Name", exact=True).fill("lr=0.03,width=32")
    tab.press_button("Rename")
    wait_for(lambda: client.run(ids["trial-8"])["name"] == "lr=0.03,width=32")
    assert search(tab, "lr=0.03,width=32") == ["lr=0.03,width=32"]
    search(tab, "lr=0.03")
    tab.get_by_label("Pick all of these").check()
    tab.settled().get_by_label("Tag", exact=True).fill("worth a look")
    tab.press_button("Add tag")
    wait_for(lambda: len(client.runs(project=project, tag="worth a look")) == 3)
    assert len(search(tab, "tag:worth a look")) == 3
    tab.on("dialog", lambda dialog: dialog.accept())
    tab.press_button("Delete")
    wait_for(lambda: len(client.runs(project=project)) == 6)


def test_seeds_are_grouped_into_bands(tab, server, connect):
    _, ids = sweep(connect)
    tab.open(server, "compare?" + "&".join(f"run={each}" for each in ids.values()))
    assert list(tab.lines("loss")) == list(tab.lines("val_loss")) == list(ids)
    tab.choose("Group by", value="lr")
    medians = {step: loss_at(step, 0.1, 1) for step in range(STEPS)}
    assert tab.lines("loss")["lr = 0.1 (3)"] == pytest.approx(medians)
    band = tab.traces("loss")[2]["y"]
    assert (band[0], band[-2]) == pytest.approx((loss_at(0, 0.1, 0), loss_at(0, 0.1, 2)))
    tab.choose("Smooth over", value="16")
    tab.choose("Axis", value="log")
    assert list(tab.lines("loss")["lr = 0.1 (3)"]) == [7.5, 23.5, 35.5]
    assert tab.plot("loss").evaluate("plot => plot.layout.yaxis.type") == "log"


def test_a_comparison_says_what_it_leaves_out(tab, server, connect):
    _, ids = sweep(connect, seeds=10)
    (wild := connect()).open(name="wild")
    wild.store(*(part(step, 10.0**step) for step in range(30)))
    runs = [*ids.values(), wild.finish(), "deleted"]
    tab.open(server, "compare?" + "&".join(f"run={each}" for each in runs))
    assert {*ids, "wild"} < set(tab.lines("loss"))
    assert tab.plot("loss").evaluate("plot => plot.layout.yaxis.range")[1] < 3
    for text in ("no such run: deleted", "No values in these steps: wild", "goes off the axis"):
        expect(tab.locator("main")).to_contain_text(text)


def test_an_incident_tells_its_story_on_one_page(tab, server, watch, client):
    model = Residual()
    with watch(model, optimizer := sgd(model)) as run:
        for step in range(40):
            x = batch(step)
            x[4, 0] = torch.nan if step == 33 else x[4, 0]
            with run.label([f"doc-{step}-{row}" for row in range(len(x))]):
                (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    (alert,) = client.alerts(run.id)
    tab.open(server, f"alerts/{alert['id']}")
    expect(tab.get_by_role("cell", name="doc-33-4")).to_be_visible()
    plots = ["Forward, at every step", "Loss", "Learning rate", "Gradient norm", "Step time"]
    assert len({tuple(tab.step_range(each)) for each in plots}) == 1
    broken = tab.traces("Forward, at every step")[1]
    assert broken["x"][broken["z"][0].index(1)] == 33
    rates = client.records(run.id, kind="signal", tensor="lr")
    assert tab.lines("Learning rate")["Learning rate"] == {x["step"]: x["max"] for x in rates}


def test_each_experts_load_is_drawn(tab, server, watch):
    model, x = nn.Sequential(Experts()), batch(shape=(200, 8))
    shares = model[0].router(x).topk(2).indices.flatten().bincount(minlength=6) / 200
    with watch(model, optimizer := sgd(model)) as run:
        train(model, optimizer, 1, run, lambda _: x)
    (drawn,) = tab.open(server, f"runs/{run.id}/internals").traces("Load by expert")
    assert [row[0] for row in drawn["z"]] == pytest.approx(shares.tolist(), abs=1e-3)


def test_a_resumed_run_is_marked_and_keeps_its_attempts_apart(tab, server, connect):
    (raw := connect()).open(config='{"lr": 9}')
    raw.store(*falling_loss(range(80)), part(80, 0.0, nans=1), part(81, 0.0, nans=1))
    (resumed := connect()).open(run=raw.finish(), start_step=60, config='{"lr": 1}')
    resumed.store(*falling_loss(range(60, 120)))
    tab.open(server, f"runs/{resumed.finish()}")
    marks = "plot => plot.layout.shapes.map((shape) => shape.x0)"
    assert (tab.plot("Metrics").evaluate(marks), list(tab.lines("Metrics"))) == ([60], ["loss"])
    expect(tab.locator("main")).to_contain_text("1 alert in steps of other attempts")
    tab.choose("Steps of", value="0")
    assert tab.plot("Metrics").evaluate(marks) == [80]
    assert list(tab.lines("Metrics")["NaN or infinite"]) == [80, 81]


def test_nothing_is_painted_over_steps_that_were_not_measured(tab, demo):
    run = demo.ids["faulty"]
    tab.open(demo, f"runs/{run}")
    for drawn in (
        tab.traces("Layers against steps")[0],
        tab.open(demo, f"runs/{run}/layer?name=compress").traces("Histograms")[0],
    ):
        at = max(n for n, edge in enumerate(drawn["x"]) if edge <= NAN_STEP)
        assert {[*row, None][at] for row in drawn["z"]} == {None}


def test_a_long_series_keeps_its_spike(tab, server, connect):
    (raw := connect()).open([("train", "a", "output", "0")])
    raw.store(*(part(step, 4.79 if step == 2345 else 0.5) for step in range(5000)))
    lines = tab.open(server, f"runs/{raw.finish()}/layer?name=a").lines("Statistic")
    assert (lines["train"][2345], set(lines["train"].values())) == (4.79, {0.5, 4.79})


def test_a_report_opens_alone_and_keeps_text_as_text(tab, server, watch, client, tmp_path):
    model = nn.Sequential()
    model.add_module(MARKUP, nn.Linear(8, 4))
    with watch(model, optimizer := sgd(model), name=MARKUP, config={MARKUP: MARKUP}) as run:
        train(model, optimizer, 15, run)
        with run.label([MARKUP] * 6):
            train(model, optimizer, 1, run, lambda step: batch() * torch.nan)
    client.note(run.id, MARKUP)
    (alert,) = client.alerts(run.id)
    with tab.open(server, f"alerts/{alert['id']}").expect_download() as saved:
        tab.get_by_role("button", name="Save as a file").click()
    saved.value.save_as(incident := tmp_path / "incident.html")
    command(
        "layerwatch", "report", run.id, str(whole := tmp_path / "run.html"), "--url", server.url
    )
    for path in (incident, whole):
        tab.requests.clear()
        tab.goto(path.as_uri())
        expect(tab.get_by_role("heading", level=1)).to_contain_text(MARKUP)
        expect(tab.locator("body")).to_contain_text("since step 15")
        expect(tab.plot("Outputs, by their root mean square")).to_be_visible()
        assert (tab.locator("img, script, a").count(), tab.requests) == (0, [path.as_uri()])
        assert not re.search(rf"lwt_|ticket|{server.url}", path.read_text())


def test_a_detector_is_tried_tuned_and_turned_off(tab, server, connect, client):
    (raw := connect()).open(project=(project := secrets.token_hex(4)))
    raw.store(*falling_loss(range(200), spike_at=100))
    raw.finish()

    def tuned():
        return next(
            x["tuned"] for x in client.detectors(project=project) if x["name"] == "loss_spike"
        )

    tab.open(server, f"detectors?project={project}&name=loss_spike")
    tab.get_by_label("sigmas").fill("5000")
    tab.press_button("Backtest")
    expect(tab.locator("main")).to_contain_text("raise 0 alerts, and the present ones 1")
    assert tuned() == {}
    tab.press_button("Save")
    wait_for(lambda: tuned() == {"sigmas": 5000})
    expect(tab.get_by_label("sigmas")).to_be_hidden()
    tab.settled().press_button("Turn loss_spike off")
    wait_for(lambda: tuned() == {"sigmas": 5000, "enabled": False})
    expect(tab.open(server, f"runs/{raw.run}").locator("main")).to_contain_text("1 detector off")


def test_a_rule_keeps_every_field_when_renamed_and_replaces_no_other(tab, server, connect, client):
    (raw := connect()).open(project=(project := secrets.token_hex(4)))
    raw.store(part(0))
    fields = {"project": project, "run": "a*", "tags": ["b", "c, d"], "layer": "", "kind": "metric"}
    fields |= {"tensor": "loss", "phase": "train", "field": "max", "above": 5, "below": -1}
    fields |= {"for_steps": 2, "for_seconds": 3, "severity": "critical", "advice": "Look."}
    before = client.put_rule(f"old-{project}", **fields)
    client.put_rule("taken", project=project, above=1e30)
    tab.open(server, "rules").get_by_role("row").filter(has_text=before["name"]).get_by_text(
        "Edit"
    ).click()
    expect(tab.get_by_role("heading", name="Edit the rule")).to_be_visible()
    for name in ("taken", "new"):
        tab.settled().get_by_label("Name").fill(name)
        tab.choose("Try it on", value=raw.run)
        tab.press_button("Backtest")
        tab.press_button("Save the rule")
        if name == "taken":
            expect(tab.get_by_role("alert")).to_contain_text("there is a rule called taken")
            expect(tab.get_by_role("alert")).to_be_in_viewport()
    expect(tab.get_by_role("heading", name="Write a rule")).to_be_visible()
    after = {
        each["name"]: each for each in client.rules(project=project) if each["project"] == project
    }
    assert (after.keys(), after["new"]) == ({"new", "taken"}, before | {"name": "new"})


def test_failing_delivery_is_shown(tab, own_server, connect):
    own_server.configure(
        f'[[destinations]]\nname = "pager"\ntype = "webhook"\nurl = "{own_server.url}/nowhere"\n'
        f'secret = "{"a" * 44}"'
    )
    (raw := connect(own_server.start())).open()
    raw.store(part(0, 0.0, nans=1), part(1))
    wait_for(lambda: own_server.client.destinations()[0]["last_error"])
    row = tab.open(own_server, "alerts").get_by_role("row").filter(has_text="pager")
    expect(row).to_contain_text(own_server.client.destinations()[0]["last_error"])
