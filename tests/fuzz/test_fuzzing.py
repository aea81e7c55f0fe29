"""The fuzzers, which only the full suite runs."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import layerwatch
from layerwatch._transport import spool_format
from tests.support.servers import Server, require
from tests.support.training import ROOT, mlp, sgd, train

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]


@pytest.mark.parametrize("target", ["codec", "spool"])
def test_atheris(watch, spool, tmp_path, target):
    require(find_spec("atheris"), "atheris")
    model = mlp()
    with watch(
        model, optimizer := sgd(model), server="offline", config={"a": [1]}, layers="0"
    ) as run:
        train(model, optimizer, 1, run)
    (path,) = spool.glob("*.spool")
    frames = [entry.frame for entry in spool_format.unpack(path.read_bytes())]
    (corpus := tmp_path / "corpus").mkdir()
    for number, seed in enumerate(frames if target == "codec" else [path.read_bytes()]):
        (corpus / str(number)).write_bytes(seed)
    flags = [
        "-runs=300000",
        "-seed=1",
        # The peak that it would compare is inherited from pytest's process.
        "-rss_limit_mb=0",
        "-malloc_limit_mb=2048",
        "-timeout=10",
        "-max_total_time=240",
        f"-artifact_prefix={tmp_path}/",
    ]
    command = [sys.executable, "-m", "tests.fuzz.targets", target, corpus, *flags]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=ROOT)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert int(re.findall(r"cov: (\d+)", result.stderr)[-1]) > 50


CHECKS = ["not_a_server_error"]
CHECKS += [f"{each}_conformance" for each in ("status_code", "content_type", "response_schema")]


def test_schemathesis(watch, tmp_path):
    server = Server(tmp_path / "data", flags=["--auth"]).configure(
        "[limits]\nrequests_per_second = 1e6"
    )
    token, model = server.token("write", "*"), mlp()
    try:
        # The run stays open, so that it cannot be deleted.
        options = {"server": server.start().address, "token": token, "id": "7", "every": 1}
        run = watch(model, optimizer := sgd(model), **options)
        train(model, optimizer, 12, run)
        run.log(loss=float("nan"))
        train(model, optimizer, 1, run)
        assert run.flush()
        (tmp_path / "schemathesis.toml").write_text(
            '[[operations]]\ninclude-path-regex = "/runs/|/series|/diff"\n'
            'parameters = { id = "7", run = "7", a = "7", b = "7" }\n'
        )
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--url", server.url, "--header", f"Authorization: Bearer {token}"]
        command += ["--checks", ",".join(CHECKS), "--max-examples", "60", "--seed", "0"]
        command += ["--exclude-path", "/api/v1/alerts/events", "--request-timeout", "60"]
        command += ["--phases", "examples,coverage,fuzzing"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr
        assert int(re.search(r"Tested: (\d+)", result.stdout)[1]) > 30
        assert layerwatch.Client(server.url, token).health()["rule_errors"] == {}
        run.close()
    finally:
        server.stop()
    assert "Traceback" not in server.log.read_text()
