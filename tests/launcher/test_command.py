"""The launcher runs a program as python does, and says why it has found nothing."""

import os
import re
import signal
import subprocess
import sys

import pytest

import layerwatch
from layerwatch._launcher.command_line import of_words
from tests.launcher import programs
from tests.support.launchers import LAUNCHER, execute
from tests.support.ports import free_port
from tests.support.servers import command, wait_for
from tests.support.training import finish

SURROUNDINGS = """
    import sys, sitecustomize
    print(sys.argv, sys.path, __name__, __file__, sys.flags, input(), sitecustomize.OWN)
    def fail():
        raise KeyError("its own")
    fail()
"""
WORDS = ["--help", "-m", "--", "--project", "", "a b", "*"]
NOTHING = "layerwatch: found nothing to watch: "


@pytest.mark.parametrize("is_module", [False, True])
def test_a_program_sees_and_does_the_same(written, tmp_path, is_module):
    program = written(SURROUNDINGS)
    written("OWN = 'the system has one too'", "sitecustomize.py")
    target = ["-m", "train"] if is_module else [program]
    options = {"input": b"typed\n", "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    alone, launched = (
        subprocess.run([*start, *target, *WORDS], capture_output=True, **options)
        for start in ([sys.executable, "-O"], [sys.executable, "-O", *LAUNCHER[1:]])
    )
    assert (launched.returncode, launched.stdout) == (1, alone.stdout)
    assert b"has one too" in alone.stdout
    assert (
        launched.stderr
        == alone.stderr + f"{NOTHING}the program ended without importing torch\n".encode()
    )


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGTERM, "preempted"), (signal.SIGINT, "failed")]
)
def test_a_signal_reaches_the_program_and_ends_its_run(server, written, number, state):
    program = written("""
        import signal, time, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        print(flush=True)
        time.sleep(100)
    """)
    words = [*LAUNCHER, "--server", server.address, "--id", number.name, program]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    process.send_signal(number)
    finish(process, -number)
    wait_for(lambda: server.client.run(number.name)["state"] == state)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("pass", "made no optimizer"),
        ("o = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())", "never ran its model to train"),
        ("for _ in range(5): torch.ones(1, requires_grad=True).backward()", "belongs to no"),
    ],
)
def test_it_says_why_it_has_found_nothing(launch, written, source, reason):
    (line,) = launch(written(f"import torch\n{source}")).said
    assert line.startswith(NOTHING)
    assert reason in line


def test_an_option_that_does_not_fit_the_model_spares_the_training(launch):
    done = launch("--layers", "none.*", programs.__file__, "gan")
    (line,) = done.said
    assert "not watching generator, critic with Adam: `layers`: no layer matches" in line
    assert (done.runs, len(done.output.splitlines())) == ([], 1)


def test_the_options_are_those_of_watch(launch, client):
    options = "--every 5 --layers 2 --kinds output --tag a --tag b --config depth=3 --no-boundaries"
    first, second = launch(*options.split(), "--id", "mine", programs.__file__, "sweep").runs
    assert (first["id"], second["id"], first["tags"]) == ("mine", "mine-2", ["a", "b"])
    assert first["config"]["depth"] == 3
    found = [(r["step"], r["layer"], r["kind"]) for r in client.records("mine")]
    assert found == [(step, "2", "output") for step in (0, 5, 10)]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--server=http://host", "must be an ingest address"),
        ("--kinds=outputs", "the nearest are 'output'"),
        ("--tracker=comet", "'comet' is not known"),
        ("--config=depth", "takes KEY=VALUE"),
        ("--kinds-every=param=0", "must be between 1"),
        ("--id=a/b", "no slash"),
    ],
)
def test_a_wrong_option_is_refused_before_the_program_runs(written, option, cause):
    done = command("layerwatch", "run", option, written("print('ran')"), code=2)
    assert (cause in done.stderr, done.stdout) == (True, "")


def test_a_missing_program_gets_pythons_own_error():
    assert "can't open file" in execute(*LAUNCHER, "missing.py", code=2).errors[0]


def test_with_no_server_it_starts_the_local_one(written):
    program = written(f"""
        from layerwatch_proto import limits
        limits.DEFAULT_HTTP_PORT, limits.DEFAULT_INGEST_PORT = {free_port()}, {free_port()}
        from tests.launcher import programs
        programs.gan()
    """)
    (line,) = execute(*LAUNCHER, program, PYTHONPATH=".").said
    url, run, pid = re.search(r"(http://\S+)/#/runs/(\w+)\?ticket=.* kill (\d+)", line).groups()
    try:
        assert layerwatch.Client(url).run(run)["last_step"] == programs.STEPS - 1
    finally:
        os.kill(int(pid), signal.SIGTERM)


def test_a_command_line_that_argparse_has_not_seen_is_read_by_its_form():
    words = "config.yaml --lr 3e-4 --batch-size=8 --fp16 --sizes 1 -2 model.depth=4 +seed=x secret"
    assert of_words(words.split()) == {
        "lr": 3e-4,
        "batch_size": 8,
        "fp16": True,
        "sizes": [1, -2],
        "model.depth": 4,
        "seed": "x",
    }
