"""The query commands, as processes, in pipes and on terminals."""

import csv
import io
import json
import os
import pty
import re
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from layerwatch._cli.demo.runs import FAULT_STEP
from layerwatch._cli.sparklines import sparkline
from tests.support.ports import free_port
from tests.support.servers import Server, command
from tests.support.training import mlp, sgd, train
from tests.support.wire import part

CONTROLS = "a\x1b[2J\x1b]0;x\x07\x9b\r\u202e[bold]:smile:"


def ask(server, *words, **options):
    return command("layerwatch", *words, "--url", server.url, **options)


def started(server, *words, **options):
    words = [sys.executable, "-m", "layerwatch", *words, "--url", server.url]
    return subprocess.Popen(words, text=True, **options)


def on_a_terminal(server, *words, **environment):
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""} | environment
    process = started(server, *words, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    output = b""
    with suppress(OSError):
        while piece := os.read(controller, 65536):
            output += piece
    os.close(controller)
    process.wait(30)
    return output.decode()


def test_runs(demo):
    heading, *rows = ask(
        demo, "runs", "--sort", "name", "--config", "fault_step>0"
    ).stdout.splitlines()
    assert heading.split()[:5] == ["id", "project", "name", "state", "alerts"]
    assert [row.split()[2] for row in rows] == ["faulty", "jolted", "misfed"]
    assert rows[0].split()[:6] == [
        demo.ids["faulty"][:8],
        "demo",
        "faulty",
        "finished",
        "1",
        "critical",
    ]
    result = ask(demo, "runs", "--json", "--limit", "2")
    found = json.loads(result.stdout)
    assert [run | {"health": None, "metrics": None} for run in found] == demo.client.runs()[:2]
    assert [run["health"]["status"] for run in found] == ["warning"] * 2
    assert "--limit" in result.stderr


def test_show(demo):
    lines = ask(demo, "show", "faulty").stdout.splitlines()
    rows = {line.split()[0]: line.split() for line in lines if line}
    assert re.fullmatch("[▁-█]+!+", rows["compress"][1])
    assert rows["compress"][2] == rows["conv"][2] == "NaN"
    assert rows["#1"][1:4] == ["critical", "run_ended", "non_finite"]

    run = demo.ids["jolted"]
    words = ("--kind", "param", "--field", "max", "--layer", "head", "--json")
    (panel,) = json.loads(ask(demo, "show", run[:6], *words).stdout)["layers"]
    weight, bias = demo.client.records(run, layer="head", kind="param")[-2:]
    assert panel["last"] == [weight["max"], bias["max"]]


def test_a_sparkline_shows_changes_and_not_noise():
    assert sparkline([1, 10, None, 5, 1e7], [3], False).plain == "▁▂ !█"
    assert sparkline([1.0, 1.01, 0.99], [], False).plain == "▁▁▁"
    assert sparkline([-1e308, 1e308], [], True).plain == "_#"


def test_a_terminal_gets_colour_and_a_bar_within_its_width(demo):
    output = on_a_terminal(demo, "show", "jolted")
    assert "Reading" in output
    assert "\x1b[33m" in output
    rows = [line for line in output.splitlines() if line.startswith("blocks.")]
    assert len(rows) == 20
    assert max(map(len, rows)) <= 80
    narrow = on_a_terminal(demo, "show", "jolted", COLUMNS="45")
    assert len(re.findall(r"^blocks\.1\.up .*\d\r$", narrow, re.MULTILINE)) == 2
    assert "\x1b" not in on_a_terminal(demo, "runs", NO_COLOR="1")


@pytest.mark.parametrize(
    ("name", "severity", "code"),
    [
        ("healthy", "info", 0),
        ("jolted", "critical", 0),
        ("jolted", "warning", 1),
        ("faulty", "warning", 1),
    ],
)
def test_alerts_give_an_exit_code(demo, name, severity, code):
    result = ask(demo, "alerts", name, "--fail-on", severity, "--json", code=code)
    assert json.loads(result.stdout) == demo.client.alerts(demo.ids[name])


@pytest.mark.parametrize("is_of_one_run", [True, False])
def test_following_alerts(server, connect, is_of_one_run):
    (raw := connect()).open(project=(project := secrets.token_hex(4)))
    raw.store(part(0, 0.0, nans=1), part(1, 0.0, nans=1))
    words = [raw.run] if is_of_one_run else ["--project", project]
    with started(server, "alerts", "--follow", "--json", *words, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["state"] == "firing"
            raw.store(part(2), part(3), part(4))
            assert json.loads(process.stdout.readline())["state"] == "resolved"
            raw.finish()
            assert not is_of_one_run or process.wait(30) == 0
        finally:
            process.kill()


def test_diff(demo):
    output = ask(demo, "diff", "healthy", "jolted").stdout
    assert re.search(rf"fault_step +null +{FAULT_STEP}\n", output)
    assert f"first part at step {FAULT_STEP}, in blocks.1.up.weight" in output
    assert "They agree in all" in ask(demo, "diff", "healthy", "healthy").stdout


def test_export(demo, tmp_path):
    count = len(demo.client.records(demo.ids["healthy"], layer="head"))
    ask(demo, "export", "healthy", tmp_path / "run.parquet", "--layer", "head")
    assert pq.read_metadata(tmp_path / "run.parquet").num_rows == count
    piped = ask(demo, "export", "healthy", "--layer", "head").stdout
    assert len(list(csv.DictReader(io.StringIO(piped)))) == count
    assert "garble" in on_a_terminal(demo, "export", "healthy")
    with started(demo, "export", "healthy", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as cut:
        cut.stdout.readline()
        cut.stdout.close()
        assert (cut.stderr.read(), cut.wait()) == ("", 141)
    with Path("/dev/full").open("w") as full:
        assert started(demo, "export", "healthy", stdout=full).wait() == 2
    (link := tmp_path / "link.csv").symlink_to(tmp_path / "target.csv")
    ask(demo, "export", "healthy", link, "--layer", "head")
    assert (tmp_path / "target.csv").read_text() == piped


def test_sql(demo):
    query = "SELECT name, last_step FROM runs"
    assert ask(demo, "sql", query, "--run", "misfed").stdout.split() == [
        "name",
        "last_step",
        "misfed",
        "599",
    ]
    saved = f"\ufeff{query}\r\nORDER BY name;\r\n"
    answer = json.loads(ask(demo, "sql", "-", "--json", "--limit", "1", input=saved).stdout)
    assert (answer["rows"], answer["truncated"]) == ([["faulty", 599]], True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", "helthy"], "`layerwatch runs` lists them; the nearest are 'healthy'"),
        (["show", "healthy", "--layer", "haed"], "the nearest are 'head'"),
        (["alerts", "--project", "dmeo", "--fail-on", "info"], "the nearest are 'demo'"),
        (["export", "healthy", "--rank", "5"], "last rank is 0"),
        (["show", "healthy", "--kind", "outputs"], "kind"),
        (["export", "healthy", "run.xlsx"], "must be one of parquet"),
        (["export", "healthy", "/nowhere/run.csv"], "cannot be written"),
        (["sql", "SELECT nothing\nFROM runs"], "nothing"),
    ],
)
def test_a_mistake_gets_one_line(demo, words, cause):
    result = ask(demo, *words, code=2)
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert result.stdout == ""


def test_an_unreachable_server_gets_one_line():
    result = command("layerwatch", "runs", "--url", f"http://127.0.0.1:{free_port()}", code=2)
    (line,) = result.stderr.splitlines()
    assert "layerwatch-server serve" in line


def test_a_name_that_several_runs_have_is_refused(server, connect):
    name, raws = secrets.token_hex(4), [connect(), connect()]
    for raw, project in zip(raws, "ab", strict=True):
        raw.open(name=name, project=project)
    refusal = ask(server, "show", name, code=2).stderr
    assert all(raw.run in refusal for raw in raws)
    assert raws[1].run in ask(server, "show", name, "--project", "b").stdout


def test_users_text_is_never_a_control_code(server, connect):
    (raw := connect()).open(
        [("train", CONTROLS, "output", "0")],
        name=CONTROLS,
        project=(project := secrets.token_hex(4)),
    )
    raw.store(part(0, 0.0, nans=1), part(1))
    for words in (["runs"], ["show", raw.run], ["alerts"], ["sql", "SELECT name FROM runs"]):
        output = on_a_terminal(server, *words, "--project", project, COLUMNS="300")
        assert r"a\x1b[2J\x1b]0;x\x07\x9b\r\u202e[bold]:smile:" in output
        assert not re.search("\x1b\\[2J|[\x07\x9b\u202e]", output)


def test_help_and_queries_import_no_torch(demo):
    for words, unwanted in (
        (["--help"], "torch|httpx|numpy"),
        (["runs", "--url", demo.url], "torch"),
    ):
        result = command("layerwatch", *words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert re.search(r"\| +typer$", result.stderr, re.MULTILINE)
        assert not re.search(rf"\| +({unwanted})$", result.stderr, re.MULTILINE)


def test_doctor(tmp_path, watch, request):
    server = Server(tmp_path / "data", flags=["--auth"])
    token, stranger = server.token("write", "gpt"), Server(tmp_path / "other").token("write", "*")
    request.addfinalizer(server.start().stop)
    with watch(model := mlp(), optimizer := sgd(model), server="offline"):
        train(model, optimizer, 1)

    def findings(token, code):
        words = ("doctor", "--json", "--server", server.address, "--token", token)
        found = json.loads(ask(server, *words, code=code).stdout)
        return {each["check"]: f"{each['status']}: {each['detail']}" for each in found[::-1]}

    well = findings(token, 0)
    assert well["token"] == "ok: the role write in gpt"
    assert well["ingest"] == f"ok: {server.address} takes connections"
    assert well["kernel"] == f"ok: numba on cpu, with torch {torch.__version__}"
    assert re.match(r"note: \d+ records .* `layerwatch sync`", well["spool"])
    unwell = findings(stranger, 1)
    assert [unwell[check].split(":")[0] for check in ("server", "token", "ingest")] == [
        "ok",
        "problem",
        "problem",
    ]
