"""Who a run is: its id and name, its rank, and where it runs."""

import contextlib
import getpass
import itertools
import json
import os
import platform
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist

from layerwatch._base.text import as_name, as_text
from layerwatch._torch.devices import default_store

_ADJECTIVES = "amber brisk calm deep eager fair gentle hazy keen lucid mellow nimble quiet swift"
_NOUNS = "aspen brook cedar delta ember fjord glade heron isle lark mesa otter ridge tarn"
_watches = itertools.count()
_PROCESS = secrets.token_hex(12)


@dataclass(frozen=True)
class Identity:
    """Which run a process belongs to, and which of its ranks it is."""

    id: str
    name: str
    rank: int
    world_size: int
    # Shared by the ranks of one launch, so that they open one attempt.
    launch: str | None


def identify(id: str | None, name: str | None) -> Identity:
    """`secrets` draws on the system's entropy, and leaves the host's generators alone."""
    words = (secrets.choice(_ADJECTIVES.split()), secrets.choice(_NOUNS.split()))
    mine = {"id": secrets.token_hex(8), "name": f"{'-'.join(words)}-{secrets.randbelow(1000)}"}
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
        mine = _agreed(mine | {"launch": secrets.token_hex(8)})
    else:
        # SLURM's count of tasks is also set where only one runs, so the server counts them.
        task = _from_environment("SLURM_PROCID", 0) if id else 0
        rank, world_size = _from_environment("RANK", task), _from_environment("WORLD_SIZE", 1)
    return Identity(id or mine["id"], name or mine["name"], rank, world_size, mine.get("launch"))


def environment() -> dict[str, str]:
    """A fixed list of facts. The environment's other variables may hold secrets."""
    facts = {
        "host": socket.gethostname(),
        "pid": str(os.getpid()),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "layerwatch": version("layerwatch"),
        "git_commit": _git_commit(),
        "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        "slurm_step_id": os.environ.get("SLURM_STEP_ID"),
        "slurm_restart_count": os.environ.get("SLURM_RESTART_COUNT"),
    }
    return {key: as_text(value) for key, value in facts.items() if value}


def own_numbers(rank: int) -> set[int]:
    """By which a launcher may know this process."""
    variables = ("LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "SLURM_LOCALID", "SLURM_NODEID")
    return {rank, *(_from_environment(variable, rank) for variable in variables)}


def process() -> str:
    """Containers share host names and process ids, and a fork shares the random part."""
    return f"{_PROCESS}-{os.getpid()}"


def user() -> str | None:
    """A container's user may have no name."""
    with contextlib.suppress(OSError, KeyError):
        return as_name(getpass.getuser())
    return None


def _agreed(proposal: dict[str, str]) -> dict[str, str]:
    """The first rank's proposal wins, so no rank waits for another, and not all need watch."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if (store := default_store()) is None:
        return proposal
    watch = next(_watches)
    winner = json.loads(store.compare_set(f"layerwatch/{watch}", "", json.dumps(proposal)))
    # torchrun keeps its store over a restart, which continues the run as a new attempt.
    return {**winner, "launch": f"{winner['launch']}-{restart}"}


def _from_environment(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def _git_commit() -> str | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "rev-parse", "HEAD"],
            cwd=Path(script).parent if script else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2,
            check=True,
        ).stdout.strip()
    return None
