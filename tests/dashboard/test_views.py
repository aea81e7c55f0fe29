"""Each view, on the demo's real runs."""

import math
import re

import pytest
from playwright.sync_api import expect

from layerwatch._cli.demo.runs import FAULT_STEP, NAN_STEP, STEPS

HEATMAP = "Layers against steps"


def names_in(tab):
    return tab.locator("tbody tr td:nth-child(2) a").all_text_contents()


def test_runs_are_listed_filtered_sorted_and_picked(tab, demo):
    tab.open(demo)
    assert names_in(tab) == ["table", "service", "jolted", "misfed", "faulty", "healthy"]
    last_loss = demo.client.records(demo.ids["healthy"], tensor="loss")[-1]["mean"]
    healthy = tab.get_by_role("row").filter(has_text="healthy")
    expect(healthy).to_contain_text(re.compile(r"finished.*no warning.*599"))
    shown = healthy.locator("td", has=tab.locator("svg")).inner_text().split()[-1]
    assert float(shown) == pytest.approx(last_loss, rel=0.01)
    expect(tab.get_by_role("row").filter(has_text="faulty")).to_contain_text(
        re.compile("1 critical.*not finite")
    )

    tab.keyboard.press("/")
    tab.keyboard.type("ED fault_step > 0\n")
    tab.settled().press_button("Run")
    assert names_in(tab) == ["jolted", "misfed"]
    tab.press_button("Run ↑")
    tab.reload()
    assert names_in(tab.settled()) == ["misfed", "jolted"]
    for name in ("misfed", "jolted"):
        tab.get_by_label(f"Pick {name}").check()
    tab.press_button("Compare 2 runs")
    expect(tab.locator("main")).to_contain_text(f"jolted parts from misfed at step {FAULT_STEP}")


def test_the_heatmap_shows_a_faults_origin_and_spread(tab, demo):
    tab.open(demo, f"runs/{demo.ids['jolted']}")
    cells = tab.heatmap()
    assert list(cells)[:4] == ["conv", "relu1", "flatten", "hidden"]
    lit = [label for label, row in cells.items() if abs(row[FAULT_STEP]) > 2]
    assert lit[:4] == ["blocks.1.up", "blocks.1.gelu", "blocks.1.down", "blocks.1"]
    assert "head" in lit
    assert all(abs(row[FAULT_STEP - 5]) < 1 for row in cells.values())
    # It lasts, so it must not seem to end.
    assert cells["blocks.1.up"][STEPS - 5] == 4
    expect(tab.plot(HEATMAP).locator(".annotation")).to_have_text("weight_jump")
    assert all(each.startswith((demo.url, "data:", "blob:")) for each in tab.requests)


def test_the_heatmaps_numbers_are_the_records(tab, demo):
    run = demo.ids["healthy"]
    tab.open(demo, f"runs/{run}")
    tab.choose("Kind", label="weight gradients")
    tab.choose("Statistic", label="l2 norm")
    tab.choose("Colour", label="by value")
    records = demo.client.records(run, layer="head", kind="param_grad", tensor="weight")
    assert tab.heatmap()["head.weight"] == pytest.approx(
        {each["step"]: math.log10(each["l2"]) for each in records}, abs=1e-4
    )
    losses = demo.client.records(run, tensor="loss")
    assert tab.lines("Metrics")["loss"] == {each["step"]: each["mean"] for each in losses}
    tab.go_back()
    expect(tab.get_by_role("combobox", name="Colour")).to_have_value("history")


def test_values_that_are_not_finite_stand_out(tab, demo):
    broken = tab.open(demo, f"runs/{demo.ids['faulty']}").heatmap(trace=1)
    assert broken["compress"][NAN_STEP + 2]
    assert not any(NAN_STEP - 3 in row for row in broken.values())
    assert min(tab.lines("Metrics")["NaN or infinite"]) == NAN_STEP


def test_dragging_and_keys_zoom_all_plots_together(tab, demo):
    tab.open(demo, f"runs/{demo.ids['jolted']}")
    box = tab.plot(HEATMAP).locator(".nsewdrag").bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 52, steps=5)
    tab.mouse.up()
    tab.wait_for_url(re.compile(r"from=(29|30)\d&to=4[45]\d"))
    first, last = tab.settled().step_range(HEATMAP)
    assert tab.step_range("Metrics") == tab.step_range("Gradient flow") == [first, last]
    assert min(tab.lines("Metrics")["loss"]) == first
    tab.keyboard.press(".")
    assert tab.settled().step_range(HEATMAP)[0] > FAULT_STEP
    # Though no healthy step is in sight.
    assert set(tab.heatmap()["blocks.1.up"].values()) == {4}
    tab.keyboard.press("0")
    assert tab.settled().step_range("Metrics") == pytest.approx([0, STEPS], rel=0.02)


def test_a_cell_names_its_layer_and_leads_to_it(tab, demo):
    run = demo.ids["jolted"]
    tab.open(demo, f"runs/{run}")
    label = tab.locator(".heatmap").get_by_role("link", name="blocks.1.up").bounding_box()
    box = tab.plot(HEATMAP).locator(".nsewdrag").bounding_box()
    place = (box["x"] + box["width"] * 0.9, label["y"] + label["height"] / 2)
    tab.mouse.move(*place, steps=3)
    expect(tab.locator(".heatmap .hint")).to_contain_text(
        re.compile(r"blocks\.1\.upStep 5\d\d1\d\b")
    )
    tab.mouse.click(*place)
    expect(tab.get_by_role("heading", name="blocks.1.up")).to_be_visible()

    tab.settled()
    records = demo.client.records(run, layer="blocks.1.up", kind="output", phase="eval")
    _, _, band, line = tab.traces("Range")
    assert line["y"][:-1] == pytest.approx([each["mean"] for each in records])
    assert band["y"][:-1] == [r["min"] for r in records] + [r["max"] for r in records[::-1]]
    assert set(tab.lines("Statistic")) == {"train", "eval"}
    (histograms,) = tab.traces("Histograms")
    columns = [each for each in zip(*histograms["z"], strict=True) if each[0] is not None]
    assert len(columns) >= STEPS // 100
    for column in columns:
        assert sum(root**2 for root in column) == pytest.approx(1, abs=0.005)
    tab.keyboard.press("j")
    expect(tab.get_by_role("heading", name="blocks.1.gelu")).to_be_visible()


def test_inputs_stand_against_their_baseline(tab, demo):
    tab.open(demo, f"runs/{demo.ids['misfed']}/inputs?from=300&to=400")
    scores = tab.lines("Distance from the baseline")["the farthest call"]
    assert [step for step, score in scores.items() if score >= 1] == list(range(FAULT_STEP, 401))
    deviations = tab.lines("Standard deviation")
    assert deviations["calls"][FAULT_STEP] / deviations["its mean"][0] == pytest.approx(16, rel=0.1)
    expect(tab.locator("section", has_text="Odd batches")).to_contain_text("times larger")

    tab.open(demo, f"runs/{demo.ids['service']}/inputs")
    labels = tab.locator("section", has_text="Odd requests").locator("td:first-child")
    expect(labels).to_have_text(["request-310", "request-470"])


def test_columns_are_listed_by_how_far_they_have_moved(tab, demo):
    tab.open(demo, f"runs/{demo.ids['table']}/inputs")
    rows = tab.locator("section", has=tab.locator("h2", has_text="Columns")).locator("tbody tr")
    expect(rows).to_have_count(13)
    expect(rows.first.locator("td").nth(0)).to_have_text("magnesium")
    expect(rows.first.locator("td").nth(1)).to_have_text("1.00")
    assert (
        rows.first.locator("path.baseline").count() == rows.first.locator("path.latest").count() > 5
    )


def test_runs_are_compared(tab, demo):
    tab.open(demo, f"compare?run={demo.ids['healthy']}&run={demo.ids['jolted']}")
    expect(tab.locator("main")).to_contain_text(f"step {FAULT_STEP}, in blocks.1.up.weight")
    expect(tab.locator("section", has_text="Config").locator("td")).to_have_text(
        ["fault_step", "null", str(FAULT_STEP)]
    )
    assert list(tab.lines("loss")) == ["healthy", "jolted"]
    weights = tab.lines("Layer")
    assert weights["jolted"][FAULT_STEP] / weights["healthy"][FAULT_STEP] == pytest.approx(25)
    cells = tab.heatmap()
    assert {s for row in cells.values() for step, s in row.items() if step < FAULT_STEP} == {0}
    assert cells["blocks.1.up"][FAULT_STEP] == 4


@pytest.mark.parametrize(
    ("name", "title", "line"),
    [
        ("jolted", "root mean square of weights", "blocks.1.up.weight in healthy"),
        ("faulty", "largest row of outputs, at every step", "compress"),
        ("misfed", "standard deviation of (input)", "baseline"),
    ],
)
def test_an_alert_shows_its_evidence(tab, demo, name, title, line):
    (alert,) = demo.client.alerts(demo.ids[name])
    tab.open(demo, "alerts").locator(f"a[href='#/alerts/{alert['id']}']").click()
    expect(tab.get_by_role("heading", name=f"Evidence: the {title}")).to_be_visible()
    expect(tab.locator("main")).to_contain_text(alert["advice"])
    assert line in tab.settled().lines("Evidence")


def test_a_rule_is_tried_before_it_is_saved(tab, demo):
    tab.open(demo, "rules")
    tab.get_by_label("Name").fill("loud")
    tab.choose("Statistic", label="maximum")
    tab.choose("Try it on", value=demo.ids["jolted"])
    tab.press_button("Backtest")
    expect(tab.get_by_role("alert")).to_contain_text("give one condition")
    save = tab.get_by_role("button", name="Save the rule")
    expect(save).to_be_disabled()

    tab.get_by_label("Limit").fill("40")
    tab.press_button("Backtest")
    expect(tab.locator("main")).to_contain_text("On jolted, it would have raised 1 alert.")
    assert tab.lines("Backtest")["blocks.1.up (output)"][FAULT_STEP] > 40
    assert demo.client.rules() == []
    tab.get_by_label("Limit").fill("4000")
    expect(save).to_be_disabled()
    tab.press_button("Backtest")
    expect(tab.locator("main")).to_contain_text("it would have stayed quiet")
    save.click()
    expect(tab.get_by_role("cell", name="the maximum of outputs is above 4000")).to_be_visible()
    assert [(rule["name"], rule["above"]) for rule in demo.client.rules()] == [("loud", 4000)]

    tab.on("dialog", lambda dialog: dialog.accept())
    tab.press_button("Delete")
    expect(tab.locator("main")).to_contain_text("There are no rules of your own")
    assert demo.client.rules() == []


def test_the_theme_follows_the_system_until_it_is_chosen(tab, demo):
    tab.emulate_media(color_scheme="dark")
    tab.open(demo, f"runs/{demo.ids['healthy']}")
    expect(tab.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    dark = tab.traces(HEATMAP)[0]["colorscale"]
    tab.keyboard.press("t")
    assert tab.settled().traces(HEATMAP)[0]["colorscale"] != dark
    tab.reload()
    expect(tab.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
