"""How a watched program ends, forks and is signalled."""

import os
import re
import signal
import subprocess

import psutil
import pytest

import layerwatch
from tests.support.marks import full_except
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import ROOT, finish, mlp, script

PRELUDE = """
import os, signal, sys, time, torch, layerwatch
model = torch.nn.Linear(2, 2)
def watch():
    run = layerwatch.watch(model, server=sys.argv[1])
    model(torch.ones(2))
    run.log(loss=1.0)
    print(run.id, flush=True)
    return run
"""
SAVE_AND_EXIT = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
TERMINATE = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"
ENDINGS = {
    "falling off the end": ("watch()", 0, "finished"),
    "its own exit code": ("watch(); sys.exit(3)", 3, "failed"),
    "an exit code of 0": ("watch(); sys.exit(0)", 0, "finished"),
    "an exit that is caught": ("watch()\ntry: sys.exit(3)\nexcept SystemExit: pass", 0, "finished"),
    "an exit through `finally`": ("watch()\ntry: sys.exit(3)\nfinally: pass", 3, "failed"),
    "an uncaught exception": ("watch(); 1 / 0", 1, "failed"),
    "an exception through `with`": ("with watch(): 1 / 0", 1, "failed"),
    "Ctrl-C": ("watch(); signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "failed"),
    "SIGTERM": (f"watch(); {TERMINATE}", -signal.SIGTERM, "preempted"),
    "SIGTERM inside a hook": (
        "with watch()._capture.buffers.lock: os.kill(os.getpid(), signal.SIGTERM)",
        -signal.SIGTERM,
        "preempted",
    ),
    "SIGTERM with an earlier handler": (f"{SAVE_AND_EXIT}; watch(); {TERMINATE}", 7, "preempted"),
    "SIGTERM with a later handler": (f"watch(); {SAVE_AND_EXIT}; {TERMINATE}", 7, "preempted"),
    "SIGTERM after closing": (f"watch().close(); {TERMINATE}", -signal.SIGTERM, "finished"),
    "an exception in a child process": (
        "import multiprocessing as mp\n"
        "child = mp.get_context('fork').Process(target=lambda: (watch(), 1 / 0))\n"
        "child.start(); child.join(); sys.exit(child.exitcode)",
        1,
        "failed",
    ),
}


def with_default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(
    "name",
    full_except(["its own exit code", "an exit that is caught", "Ctrl-C", "SIGTERM"], ENDINGS),
)
def test_the_program_keeps_its_exit_status_and_the_run_its_records(server, client, name):
    source, code, state = ENDINGS[name]
    process = script(PRELUDE + source, server.address, preexec_fn=with_default_sigint)
    run_id = finish(process, code)[0].strip()
    assert client.run(run_id)["state"] == state
    assert len(client.records(run_id, kind="metric")) == 1


def test_sigterm_ends_a_program_that_is_stuck_in_native_code(server, client):
    # Locking a mutex twice waits for ever, and no signal interrupts it.
    stuck = """
import ctypes
mutex = ctypes.create_string_buffer(64)
lock = ctypes.CDLL(None).pthread_mutex_lock
lock(mutex); watch(); lock(mutex)
"""
    process = script(PRELUDE + stuck, server.address)
    run_id = process.stdout.readline().strip()
    wait_for(lambda: run_id in [run["id"] for run in client.runs()] and client.records(run_id))
    process.terminate()
    finish(process, -signal.SIGTERM)
    assert client.run(run_id)["state"] == "preempted"


def test_with_a_dead_server_the_program_still_exits():
    _, errors = finish(
        script(PRELUDE + "watch(); sys.exit(3)", f"tcp://127.0.0.1:{free_port()}"), 3
    )
    assert "`layerwatch sync` uploads them" in errors


def test_a_failure_says_what_was_raised(watch, client):
    with pytest.raises(KeyError), watch(mlp()) as run:
        raise KeyError("labels")
    assert client.run(run.id)["streams"][0]["detail"] == "KeyError: 'labels'"


def test_only_named_facts_of_the_environment_are_sent(server, client):
    variables = os.environ | {"SLURM_JOB_ID": "812", "API_SECRET": "hunter2"}
    run_id = finish(script(PRELUDE + "watch()", server.address, env=variables))[0].strip()
    facts = client.run(run_id)["streams"][0]["environment"]
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert facts.pop("git_commit", "") == commit.stdout.strip()
    assert facts.pop("slurm_job_id") == "812"
    assert set(facts) - {"cuda"} == {"host", "pid", "python", "torch", "layerwatch", "kernel"}


WORKERS = """
import sys, torch, layerwatch
model = torch.nn.Linear(2, 2)
def collate(items):
    model(torch.ones(99, 2))
    return torch.ones(len(items), 2)
if __name__ == "__main__":
    optimizer = torch.optim.SGD(model.parameters())
    run = layerwatch.watch(model, optimizer, server=sys.argv[1], every=1)
    for method in ("fork", "spawn", "fork"):
        options = dict(num_workers=1, collate_fn=collate, multiprocessing_context=method)
        for x in torch.utils.data.DataLoader(range(12), 3, **options):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    print(run.id)
"""


def test_loader_workers_exit_cleanly_and_leave_the_stream_intact(server, client, tmp_path):
    program = tmp_path / "workers.py"
    program.write_text(WORKERS)
    runner = f"import runpy; runpy.run_path({str(program)!r}, run_name='__main__')"
    output, errors = finish(script(runner, server.address))
    assert errors == ""
    inputs = client.records(output.strip(), kind="input")
    assert [(record["step"], record["numel"]) for record in inputs] == [(s, 6) for s in range(12)]
    assert client.run(output.strip())["state"] == "finished"


def test_a_local_server_is_started_once_and_outlives_its_programs():
    twice = PRELUDE + "watch().close(); watch()"
    programs = [script(twice, "local") for _ in range(2)]
    outputs, errors = zip(*map(finish, programs), strict=True)
    url, pid = re.search(r"local server at (\S+)/#/\?ticket=.* kill (\d+)", errors[0]).groups()
    try:
        assert f"kill {pid}" in errors[1]
        assert len(errors[0].splitlines()) == 1
        stored = {run["id"]: run["state"] for run in layerwatch.Client(url).runs()}
        assert stored == dict.fromkeys("".join(outputs).split(), "finished")
    finally:
        os.kill(int(pid), signal.SIGTERM)
    wait_for(
        lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie"
    )


def test_without_numba_the_fallback_serves_with_one_warning(server, client):
    source = "import sys; sys.modules['numba'] = None\n" + PRELUDE + "watch().close(); watch()"
    output, errors = finish(script(source, server.address))
    (line,) = errors.splitlines()
    assert "install layerwatch's `cpu` extra" in line
    assert client.records(output.split()[1], kind="input")[0]["mean"] == 1


def test_a_later_process_loads_the_kernel_from_the_cache(server):
    source = PRELUDE + "watch()\n"
    source += "from layerwatch._kernels.cpu_loops import gather, scan\n"
    source += "print(len(scan.stats.cache_misses), len(gather.stats.cache_misses))"
    assert finish(script(source, server.address))[0].splitlines()[1] == "0 0"


MEMORY = """
import sys, psutil, torch, layerwatch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(4, 8)
run = layerwatch.watch(model, optimizer, server=sys.argv[1], queue_bytes=1 << 20)
for step in range(100_001):
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
    if step in (20_000, 100_000):
        # Resident memory shrinks when the system reclaims pages, which could hide a leak.
        print(psutil.Process().memory_info().data, sys.getallocatedblocks())
"""


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_up", [True, False])
def test_memory_stays_flat_over_100_000_steps(server, is_up):
    address = server.address if is_up else f"tcp://127.0.0.1:{free_port()}"
    early, early_objects, late, late_objects = map(
        int, finish(script(MEMORY, address), seconds=880)[0].split()
    )
    # The allocator keeps what the largest batch took, which is a few MiB on a busy machine.
    assert late_objects - early_objects < 40_000
    assert late - early < 10 << 20
