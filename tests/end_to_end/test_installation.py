"""layerwatch as a new user gets it: from a wheel, from git, and in its container."""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from layerwatch_server._store.clickhouse import address
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import ROOT

pytestmark = pytest.mark.timeout(900)


def run(*command, code=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == code, result.stdout + result.stderr
    return result


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    return folder / "venv" / "bin"


def assert_is_the_demo(output):
    text = " ".join(output.split())
    assert "In the healthy run, nothing goes wrong. No alerts." in text
    assert re.search(r"blocks\.1\.up [▁-▃]+█+ 1\d\b", text)
    assert len(re.findall(r"#\d+ ", text)) == 7
    assert "the column `magnesium` is" in text
    assert "non_finite in demo/faulty, step 353, layer compress" in text
    assert re.search(r"input_shift .* 1[56][.\d]* times larger .* since step 350", text)


def test_the_wheel(tmp_path):
    uv = (sys.executable, "-m", "uv")
    run(*uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    run(*uv, "venv", "--python", sys.executable, tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    run(*uv, "pip", "install", "--python", programs / "python", wheel)
    for command, extra in (
        (["layerwatch", "demo"], "demo"),
        (["layerwatch-server", "serve"], "server"),
    ):
        (line,) = run(
            programs / command[0],
            command[1],
            code=2 if command[0] == "layerwatch" else 1,
            cwd=tmp_path,
        ).stderr.splitlines()
        assert f"install layerwatch's `{extra}` extra" in line

    # The heavy extras are borrowed. A path file does not pass on the checkout's own path file.
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "extras.pth").write_text(sysconfig.get_path("purelib"))
    source = run(
        programs / "python", "-c", "import layerwatch as l; print(l.__file__)", cwd=tmp_path
    )
    assert Path(source.stdout).is_relative_to(packages)
    for package in ("client/layerwatch", "server/layerwatch_server", "proto/layerwatch_proto"):
        assert files_of(packages / Path(package).name) == files_of(ROOT / package)


def files_of(package):
    files = (path for path in package.rglob("*.*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in files}


@pytest.mark.full
def test_a_git_url_with_the_demo_extra(tmp_path):
    programs = new_environment(tmp_path)
    requirement = f"layerwatch[demo] @ git+file://localhost{ROOT}"
    run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", requirement)
    assert_is_the_demo(run(programs / "layerwatch", "demo", cwd=tmp_path).stdout)


@pytest.mark.full
def test_on_a_terminal_the_demo_stays_up_until_ctrl_c():
    controller, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "layerwatch", "demo"],
        stdout=terminal,
        env=os.environ | {"BROWSER": "true"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        output = b""
        while b"Ctrl-C" not in output:
            output += os.read(controller, 65536)
        link = re.search(rb"dashboard is at .*?(http://[\d.:]+)/#/\?ticket=(\w+)", output)
        url, headers = link[1].decode(), {"Authorization": b"Bearer " + link[2]}
        assert "<title>layerwatch" in httpx.get(url).text
        assert len(httpx.get(f"{url}/api/v1/runs", headers=headers).json()["items"]) == 6
    finally:
        os.killpg(process.pid, signal.SIGINT)
        code = process.wait(60)
        os.close(controller)
    assert code == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(url)


@pytest.mark.full
def test_the_images_own_commands_in_a_clean_environment(tmp_path):
    text = (ROOT / "server" / "Dockerfile").read_text().replace("\\\n", "")
    lines = [line.split(None, 1) for line in text.splitlines() if line[:1].isupper()]
    context = tmp_path / "src"
    context.mkdir()
    for *sources, _ in (rest.split() for word, rest in lines if word == "COPY"):
        for source in sources:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
                ROOT / source, context / source
            )
    last = dict(lines)
    variables = dict(pair.split("=") for pair in last["ENV"].split())
    assert (variables["LAYERWATCH_DATA"], last["USER"]) == (last["VOLUME"], "10001")
    variables |= {"LAYERWATCH_DATA": str(tmp_path / "data"), "LAYERWATCH_HOST": "127.0.0.1"}
    variables |= {"LAYERWATCH_PORT": str(free_port()), "LAYERWATCH_INGEST_PORT": "0"}
    environment = os.environ | variables | {"PATH": f"{new_environment(tmp_path)}:{os.defpath}"}
    install = next(rest for word, rest in lines if word == "RUN")
    run(*shlex.split(install), cwd=context, env=environment)
    run("python", "-c", "import torch", code=1, env=environment)

    health_check = json.loads(last["HEALTHCHECK"].split("CMD", 1)[1])
    run(*health_check, code=1, env=environment)
    with subprocess.Popen(json.loads(last["CMD"]), env=environment, cwd=tmp_path) as server:
        try:
            wait_for(
                lambda: (
                    subprocess.run(health_check, env=environment, capture_output=True).returncode
                    == 0
                )
            )
        finally:
            server.terminate()
    assert server.returncode == 0


def test_the_compose_file():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    is_there = (
        shutil.which(compose[0])
        and not subprocess.run([*compose, "version"], capture_output=True).returncode
    )
    if not is_there and not os.environ.get("CI"):
        pytest.skip("needs Docker Compose")
    service = json.loads(run(*compose, "config", "--format=json", cwd=ROOT).stdout)["services"][
        "layerwatch"
    ]
    published = [(port["host_ip"], port["target"]) for port in service["ports"]]
    assert published == [("127.0.0.1", 7766), ("127.0.0.1", 7767)]
    assert [(volume["type"], volume["target"]) for volume in service["volumes"]] == [
        ("volume", "/data")
    ]
    assert service["environment"]["LAYERWATCH_AUTH"] == "true"
    assert (ROOT / service["build"]["dockerfile"]).exists()
    assert service["environment"]["LAYERWATCH_STORE"] == ""
    environment = os.environ | {"CLICKHOUSE_PASSWORD": "secret"}
    words = (*compose, "--profile", "clickhouse", "config", "--format=json")
    both = json.loads(run(*words, cwd=ROOT, env=environment).stdout)["services"]
    store = address.parse(both["layerwatch"]["environment"]["LAYERWATCH_STORE"])
    own, store = both[store.hosts[0]["host"]]["environment"], store.arguments
    assert (store["username"], store["password"]) == (own["CLICKHOUSE_USER"], "secret")
    assert (own["CLICKHOUSE_PASSWORD"], "ports" in both["clickhouse"]) == ("secret", False)
