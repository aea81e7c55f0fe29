"""Starts programs on several ranks."""

import os
import subprocess
import sys
from types import SimpleNamespace

from tests.support.ports import free_port
from tests.support.training import ROOT, finish

LAUNCHER = [sys.executable, "-m", "layerwatch", "run"]


def torchrun_command(ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*command, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def torchrun(server, *arguments, ranks=2):
    """Its output and its errors."""
    environment = os.environ | {"LAYERWATCH_SERVER": server.address}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    command = [*torchrun_command(ranks), *map(str, arguments)]
    return finish(subprocess.Popen(command, env=environment, **pipes))


def deepspeed_on_gloo():
    """The module. It would compile a collective of its own, and refuse float16 on many CPUs."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    return deepspeed


def execute(*command, code=0, **environment):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | environment,
        timeout=280,
    )
    assert done.returncode == code, done.stderr
    assert "internal error" not in done.stderr, done.stderr
    lines = done.stderr.splitlines()
    said = [each for each in lines if each.startswith("layerwatch:")]
    others = [each for each in lines if each not in said]
    return SimpleNamespace(output=done.stdout, said=said, errors=others)


def quiet_trackers(folder):
    """Variables that keep W&B and MLflow from calling home, and out of the user's folders."""
    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"), str(folder))
    silent = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    return folders | silent | {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
