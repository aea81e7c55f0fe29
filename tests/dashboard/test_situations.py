"""The dashboard with live, large, odd and missing data, behind tokens, and in a frame."""

import re
import secrets
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import quote

import httpx
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.support.servers import Server, wait_for
from tests.support.training import Residual, batch, mlp, sgd, train
from tests.support.wire import falling_loss, part

MARKUP = "<b>x<img src=x onerror=alert(1)><a href='x'>%{x}&amp;"


def outputs(*layers):
    return [("train", layer, "output", "0") for layer in layers]


@pytest.mark.usefixtures("quick_polls")
def test_an_empty_server_shows_the_python_that_fills_it(tab, own_server):
    tab.open(own_server.start())
    names = {"model": (model := mlp()), "optimizer": sgd(model)}
    names |= {"loader": [(batch(), torch.zeros(6, 4))] * 3, "loss_fn": nn.MSELoss()}
    exec(tab.locator("pre").inner_text(), names)
    tab.get_by_role("link", name=names["run"].name).click()
    expect(tab.get_by_role("heading", level=1)).to_contain_text(names["run"].name)
    assert list(tab.settled().heatmap()) == ["0", "1", "2", "(model)"]

    own_server.stop()
    expect(tab.get_by_role("status")).to_contain_text("The server does not answer")
    expect(tab.plot("Layers against steps")).to_be_visible()
    own_server.start()
    expect(tab.get_by_role("status")).to_be_hidden()

    for place, cause in (("runs/gone", "no run with the id 'gone'"), ("else", "no such page")):
        expect(tab.open(own_server, place).locator("main")).to_contain_text(cause)


@pytest.mark.usefixtures("quick_polls")
def test_a_live_run_grows_and_its_alert_appears_and_is_handled(tab, server, watch, client):
    model = Residual()
    run = watch(model, optimizer := sgd(model), every=1, project=secrets.token_hex(4))
    run.flush()
    tab.open(server, f"runs/{run.id}")
    expect(tab.locator(".heatmap")).to_contain_text("No layer has such records")
    typed = tab.get_by_label("Only")
    typed.press_sequentially("half a gl")
    train(model, optimizer, 5, run)
    train(model, optimizer, 1, run, lambda step: batch() * torch.nan)
    run.flush()
    expect(tab.get_by_role("link", name="non_finite")).to_be_visible()
    assert list(tab.settled().heatmap()["head"]) == list(range(5))
    assert tab.heatmap(trace=1)["head"] == {5: 1}
    expect(typed).to_be_focused()
    expect(typed).to_have_value("half a gl")

    (alert,) = client.alerts(run.id)
    tab.open(server, f"alerts/{alert['id']}")
    tab.get_by_label("Note").fill("restarting")
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("cell", name="Acknowledged by")).to_be_visible()
    tab.press_button("Silence")
    tab.press_button("Silence")
    expect(tab.get_by_text("non_finite is muted until")).to_have_count(1)
    assert (client.alert(alert["id"])["note"], client.alert(alert["id"])["silenced"]) == (
        "restarting",
        True,
    )
    tab.open(server, f"alerts?run={run.id}")
    silence = tab.locator("section", has_text="Silences").get_by_role("row")
    silence.filter(has=tab.locator(f"a[href$='{run.id}']")).get_by_role(
        "button", name="End"
    ).click()
    wait_for(lambda: not client.alert(alert["id"])["silenced"])


def test_a_graver_effect_heads_its_alert_which_is_acknowledged_and_closed(tab, server, connect):
    (raw := connect()).open(project=(project := secrets.token_hex(4)))
    raw.store(*falling_loss(range(105), spike_at=100), part(110, 0.0, nans=1))
    raw.finish()
    tab.open(server, f"alerts?project={project}")
    row = tab.locator("section", has_text="Fired until their run ended").locator("tbody tr")
    expect(row).to_contain_text(re.compile("critical.*non_finite after loss_spike.*loss was NaN"))
    row.get_by_role("link", name="non_finite").click()
    for name, note, action in (("ana", "looking", "Acknowledge"), ("bo", "<b>fixed", "Close")):
        tab.settled().get_by_label("Your name").fill(name)
        tab.get_by_label("Note").fill(note)
        tab.press_button(action)
        expect(tab.get_by_role("row").filter(has_text=f"d by {name}")).to_contain_text(note)
    expect(tab.get_by_role("button", name="Close", exact=True)).to_be_hidden()
    tab.open(server, f"runs/{raw.run}")
    expect(tab.get_by_text("1 critical, over")).to_be_visible()
    expect(tab.get_by_text("no warning")).to_be_hidden()


def test_a_thousand_layers_fold_without_hiding_a_spike(tab, server, connect):
    layers = [f"blocks.{block}.{name}" for block in range(250) for name in "abcd"]
    (raw := connect()).open(outputs(*layers))
    spike = (layers.index("blocks.137.c"), 17)
    raw.store(
        *(part(s, 9.0 if (n, s) == spike else 1.0, n) for s in range(20) for n in range(1000))
    )
    raw.store(*(part(20, 1e-9 if n == 5 else 1.0, n) for n in range(1000)))
    assert tab.open(server, f"runs/{raw.finish()}?shade=value").heatmap()["blocks.0 … 9"][20] == -9
    cells = tab.open(server, f"runs/{raw.run}?to=19").heatmap()
    assert len(cells) == 25
    for label in ("blocks.130 … 139", "blocks.137"):
        assert [name for name, row in cells.items() if any(row.values())] == [label]
        tab.get_by_role("button", name=label, exact=True).press("Enter")
        cells = tab.settled().heatmap()
    assert cells["blocks.137.c"][17] == pytest.approx(3.17, abs=0.01)
    expect(tab.get_by_role("button", name="Fold blocks.137")).to_be_focused()
    tab.keyboard.press("Enter")
    assert "blocks.137" in tab.settled().heatmap()
    tab.set_viewport_size({"width": 400, "height": 800})
    area = tab.locator(".heatmap .nsewdrag")
    wait_for(lambda: 150 < area.bounding_box()["width"] < 400)
    wait_for(lambda: tab.evaluate("document.documentElement.scrollWidth") <= 400)
    tab.press_button("Unfold all")
    assert len(tab.traces("Layers against steps")[0]["z"]) == 1000


def test_zooming_fetches_finer_columns_and_a_jump_never_becomes_usual(tab, server, connect):
    (raw := connect()).open(outputs("a"))
    raw.store(*(part(step, 1.0 if step < 1000 else 8.0) for step in range(5000)))
    cells = tab.open(server, f"runs/{raw.finish()}").heatmap()["a"]
    assert list(cells)[:2] == [0, 16]
    assert cells[max(cells)] == 3
    for _ in range(4):
        tab.keyboard.press("+")
    first, second, *_ = tab.settled().heatmap()["a"]
    assert second - first == 1


def test_gaps_and_skips_are_shown_with_their_reasons(tab, server, connect):
    (raw := connect()).open(outputs("a"))
    gap = {"reason": "spool full", "first_step": 50, "last_step": 149, "records": 10}
    skip = {"reason": "sparse layout", "layer": "b", "kind": "output", "tensor": "0", "count": 3}
    steps = [*range(0, 50, 10), *range(150, 200, 10)]
    raw.store(*map(part, steps), gaps=[gap], skips=[skip])
    cells = tab.open(server, f"runs/{raw.finish()}").heatmap()["a"]
    assert cells == dict.fromkeys(steps, 0)
    omissions = tab.locator("section", has_text="Dropped and skipped")
    for text in ("10 records dropped: spool full", "steps 50 to 149", "3 tensors skipped: sparse"):
        expect(omissions).to_contain_text(text)


def test_a_run_shows_what_watching_it_cost(tab, server, connect):
    (raw := connect()).open(outputs("a"))
    cost = {"seconds": 200, "hook_seconds": 13, "sender_seconds": 0.5, "device_bytes": 3 * 10**9}
    raw.store(part(0), cost=cost)
    shown = tab.open(server, f"runs/{raw.finish()}").locator("section", has_text="watching cost")
    for text in ("6.5% of the time (13 s)", "0.25% of the time", "3 GB", "raise every"):
        expect(shown).to_contain_text(text)


def test_ranks_are_shown_one_by_one(tab, server, connect):
    run = secrets.token_hex(8)
    for rank in range(2):
        (raw := connect()).open(outputs("a"), run=run, rank=rank, world_size=2, launch=run)
        raw.store(*(part(step, rank + 1.0) for step in range(3)))
    lines = tab.open(server, f"runs/{run}/layer?name=a").lines("Ranks")
    assert lines == {f"rank {rank}": dict.fromkeys(range(3), rank + 1) for rank in range(2)}
    tab.open(server, f"runs/{run}?rank=1&field=max").locator(".heatmap a").click()
    expect(tab.get_by_role("combobox", name="Statistic")).to_have_value("max")
    assert tab.settled().lines("Statistic")["train"] == dict.fromkeys(range(3), 2)


@pytest.mark.usefixtures("quick_polls")
def test_a_late_start_a_gap_zeros_and_the_last_step_are_in_sight(tab, server, connect):
    first, run = 1_234_000, secrets.token_hex(8)
    tab.open(server, f"runs/{run}?axis=log")
    expect(tab.get_by_role("heading", name="Not found")).to_be_visible()
    (raw := connect()).open(
        [*outputs("a"), ("train", "", "metric", "loss")], run=run, start_step=first
    )
    steps = [first + each for each in (*range(10), *range(90, 100))]
    raw.store(*(part(s, float(s != steps[-2]), series) for s in steps for series in (0, 1)))
    expect(tab.plot("Metrics")).to_be_visible()
    assert tab.settled().step_range("Metrics") == [first, first + 100]
    line, zeros = tab.traces("Metrics")
    assert (line["x"], zeros["x"]) == ([*steps[:10], None, *steps[10:], None], [steps[-2]])
    ticks = tab.plot("Metrics").locator(".xtick").all_text_contents()
    assert ticks[:2] == ["1,234,000", "1,234,020"]

    tab.plot("Metrics").locator(".legendtoggle").first.click()
    wait_for(lambda: tab.traces("Metrics")[0].get("visible"))
    raw.store(part(first + 100, series=1))
    wait_for(lambda: first + 100 in tab.lines("Metrics")["loss"])
    assert tab.traces("Metrics")[0]["visible"] == "legendonly"


def test_names_stay_text(tab, server, watch, client):
    ids = []
    for rate in (1, 2):
        model = nn.Sequential()
        model.add_module(MARKUP, nn.Linear(8, 4))
        names = {"name": MARKUP, "project": MARKUP, "tags": [MARKUP], "config": {MARKUP: rate}}
        with watch(model, sgd(model), id=f"a?b#c%d {secrets.token_hex(4)}", **names) as run:
            model[0].weight.data[0, 0] = torch.nan
            run.log({MARKUP: 1.0, "loss": model(batch()).sum()})
        ids.append(quote(run.id, safe=""))
    (alert,) = client.alerts(run.id)
    places = [f"?project={quote(MARKUP)}", f"compare?run={ids[0]}&run={ids[1]}"]
    places += [
        f"alerts/{alert['id']}",
        f"runs/{ids[0]}/layer",
        f"runs/{ids[0]}?metric={quote(MARKUP)}",
    ]
    for place in places:
        expect(tab.open(server, place).locator("main")).to_contain_text(MARKUP)
        assert tab.locator("main img, main svg a, main svg tspan[style*=bold]").count() == 0
    expect(tab.plot("Metrics").locator(".legendtext")).to_have_text(MARKUP)


def test_the_policy_stops_scripts_that_are_not_the_servers(tab, server):
    tab.open(server, "rules").evaluate(
        "document.head.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))"
    )
    assert tab.evaluate("window.ran") is None
    assert "Content Security Policy" in tab.errors.pop()
    folder = re.search(r"dashboard/\w+/", httpx.get(server.url).text)[0]
    assert httpx.get(f"{server.url}/{folder}%2e%2e/_serve.py").status_code == 404


def test_signing_in(tab, tmp_path, connect, request):
    server = Server(tmp_path / "data", flags=["--auth"])
    writer, reader = server.token("write", "*"), server.token("read", "ours", user="reader")
    request.addfinalizer(server.start().stop)
    for project in ("ours", "theirs"):
        (raw := connect(server, writer)).open(project=project, name=f"{project}-run")
        raw.store(part(0, 0.0, nans=1), part(1))
    tab.open(server, "alerts?state=all")
    tab.keyboard.type("wrong\n")
    expect(tab.get_by_role("alert")).to_contain_text("token")
    tab.get_by_label("Token").fill(f" {reader} ")
    tab.keyboard.press("Enter")
    expect(tab.locator("tbody td:nth-child(3)")).to_have_text(["ours / ours-run"])
    expect(tab.get_by_role("banner")).to_contain_text("reader · read")
    tab.get_by_role("link", name="non_finite").click()
    expect(tab.get_by_role("button", name="Acknowledge")).to_be_disabled()
    expect(tab.get_by_text("Your token can only read.")).to_be_visible()
    assert not any(reader in each for each in tab.requests)
    tab.get_by_role("button", name="Sign out").click()
    expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_notebook_frames_the_run_and_cannot_change_it(tab, server, watch, tmp_path):
    model = mlp()
    run = watch(model, optimizer := sgd(model))
    train(model, optimizer, 1, run, lambda step: batch() * torch.nan)
    (tmp_path / "index.html").write_text(run.show()._repr_html_())
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as notebook:
        Thread(target=notebook.serve_forever, daemon=True).start()
        tab.goto(f"http://localhost:{notebook.server_port}")
        notebook.shutdown()
    frame = tab.frame_locator("iframe")
    expect(frame.get_by_role("img", name="Layers against steps")).to_be_visible()
    frame.get_by_role("link", name="non_finite").click()
    expect(frame.get_by_role("heading", name="Evidence")).to_be_visible()
    expect(frame.get_by_text("Acknowledge")).to_be_hidden()
