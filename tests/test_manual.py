"""The manual keeps up with the code."""

import inspect
import re

import pytest
import typer.main

import layerwatch
from layerwatch._cli.app import app as client_app
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._api.alert_models import Alert
from layerwatch_server._cli import app
from layerwatch_server._config import _parse
from layerwatch_server._delivery.notifier import Destination
from tests.support.training import ROOT, Residual, batch, sgd, train


def quoted_in(page):
    return set(re.findall(r"`([\w-]+)[`(]", (ROOT / "docs" / page).read_text()))


def test_every_argument_and_member_is_documented():
    members = {name for name in vars(layerwatch.Run) if not name.startswith("_")}
    assert {*inspect.signature(layerwatch.watch).parameters, *members} <= quoted_in("watching.md")


def test_every_check_is_documented():
    assert set(layerwatch.checks.__all__) <= quoted_in("checks.md")


@pytest.mark.parametrize("page", ["checks.md", "in-process.md"])
def test_the_examples_of_a_page_run(page, server, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERWATCH_SERVER", server.address)
    names = {"layerwatch": layerwatch, "model": (model := Residual()), "optimizer": sgd(model)}
    names |= {"batch": batch(), "train": train}
    for example in re.findall(r"```python(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(example, names)
    names["run"].close()
    assert "blocks.1.fc" in capsys.readouterr().out


def test_the_examples_of_the_flight_recorder_run(server, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERWATCH_SERVER", server.address)
    monkeypatch.setattr(layerwatch, "Client", lambda: server.client)
    loader = [(range(6), batch(step), batch()[:, :4]) for step in range(5)]
    loader[3][1][2, 0] = float("nan")
    names = {"layerwatch": layerwatch, "model": (model := Residual()), "optimizer": sgd(model)}
    names |= {"loader": loader, "loss_fn": lambda output, y: (output - y).square().mean()}
    page = (ROOT / "docs/flight-recorder.md").read_text()
    for example in re.findall(r"```python(.*?)```", page, re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    assert "In the replay of step 3, the input `x`" in printed
    assert re.search(r"^3 \[\('', 'input', [\d.]+, 1\)", printed, re.MULTILINE)


def test_the_examples_of_signals_run(watch, own_server, monkeypatch, capsys):
    monkeypatch.setenv("LAYERWATCH_URL", own_server.start().url)
    with watch(model := Residual(), optimizer := sgd(model), server=own_server.address) as run:
        train(model, optimizer, 3)
    names, page = {"layerwatch": layerwatch, "run": run}, (ROOT / "docs/signals.md").read_text()
    for example in re.findall(r"```python(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert re.search(r"^2 [\d.]+$.*^validation lacking", capsys.readouterr().out, re.M | re.S)


def test_every_flag_and_variable_is_documented():
    options = typer.main.get_command(app).commands["serve"].params
    names = {name for option in options for name in (*option.opts, option.envvar)}
    assert names <= quoted_in("server.md")


def test_every_server_command_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"layerwatch-server {name}" not in manual] == []


def test_the_clients_methods_are_listed_with_their_real_arguments():
    table = (ROOT / "docs/api.md").read_text().partition("| route |")[2].partition("\n\n")[0]
    calls = re.findall(r"`(\w+)\(([^)]*)\)`", table)
    assert len(calls) > 30
    for name, arguments in calls:
        real = inspect.signature(getattr(layerwatch.Client, name)).parameters
        assert set(re.findall(r"\w+", arguments)) <= real.keys(), name


def test_every_command_is_documented():
    named = re.findall(r"^\| `(\w+)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert set(named) == set(typer.main.get_command(client_app).commands)


def test_the_examples_of_queries_run(watch, own_server, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERWATCH_URL", own_server.start().url)
    for rate in (0.001, 0.002):
        model = Residual()
        with watch(
            model, optimizer := sgd(model), config={"lr": rate}, server=own_server.address
        ) as run:
            train(model, optimizer, 3, run)
    (example,) = re.findall(r"```python(.*?)```", (ROOT / "docs/queries.md").read_text(), re.DOTALL)
    exec(example, {})
    assert "'kind': 'param'" in capsys.readouterr().out
    assert (tmp_path / "run.parquet").exists()


def test_the_example_of_storage_settings_is_valid():
    (example,) = re.findall(r"```toml(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)
    storage = _parse(example.encode())[-1].storage("gpt")
    assert (storage.quota_gb, storage.thin_after_days) == (float("inf"), 90)


@pytest.mark.parametrize("name", DETECTORS)
def test_every_detector_is_documented_with_its_defaults(name):
    (row,) = re.findall(rf"^\| `{name}` .*", (ROOT / "docs/detectors.md").read_text(), re.MULTILINE)
    stated = re.findall(r"`(\w+)` ([\d.e-]+)", row.split("|")[4])
    defaults = DETECTORS[name].defaults.model_dump(exclude={"enabled", "severity"})
    assert {setting: float(value) for setting, value in stated} == defaults


def test_every_field_of_alerts_rules_and_destinations_is_documented():
    fields = {*Alert.model_fields, *Rule.model_fields, *Destination.model_fields}
    assert fields <= quoted_in("alerts.md")


def test_the_example_of_a_configuration_file_is_valid(monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK", "https://example.org/hook")
    (example,) = re.findall(r"```toml(.*?)```", (ROOT / "docs/alerts.md").read_text(), re.DOTALL)
    policy, notifiers, *_ = _parse(example.encode())
    assert (len(policy.rules), len(policy.tunings), len(notifiers)) == (1, 2, 1)


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "proto/README.md", *(ROOT / "docs").glob("*.md")],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
