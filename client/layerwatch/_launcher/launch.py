"""What the command hands to the program's processes, through their environment."""

import json
import os
import secrets
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

_SETTINGS, _FIRST_PROCESS = "LAYERWATCH_LAUNCH", "LAYERWATCH_LAUNCHED"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Launch:
    """One call of `layerwatch run`."""

    # For `watch`.
    options: dict[str, Any]
    # A file that any process makes once it has found something, to tell the first one.
    sign: str

    @classmethod
    def current(cls) -> "Launch | None":
        text = os.environ.get(_SETTINGS)
        return cls(**json.loads(text)) if text else None

    @property
    def is_first_process(self) -> bool:
        return os.environ.get(_FIRST_PROCESS) == str(os.getpid())

    def note_found(self) -> None:
        if not self.is_first_process:
            with suppress(OSError):
                os.close(os.open(self.sign, os.O_CREAT | os.O_EXCL, 0o600))

    def take_sign(self) -> bool:
        """Whether another process has found something."""
        with suppress(OSError):
            Path(self.sign).unlink()
            return True
        return False


def become(
    program: str, arguments: list[str], is_module: bool, options: dict[str, Any]
) -> NoReturn:
    """Replaces this process with the program. Raises `OSError` if that cannot be run."""
    sign = Path(tempfile.gettempdir()) / f"layerwatch-{secrets.token_hex(12)}"
    path = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        _SETTINGS: json.dumps(asdict(Launch(options, str(sign)))),
        _FIRST_PROCESS: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(path),
    }
    command = [*_runner(program, is_module), *arguments]
    os.execve(command[0], command, environment)


def _runner(program: str, is_module: bool) -> list[str]:
    # Such as the -u that torchrun gives.
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    python = [sys.executable, *(each for each in flags if each != "-m")]
    if is_module:
        return [*python, "-m", program]
    command = None if program.endswith(".py") else shutil.which(program)
    # A file here comes before a command of the same name.
    is_script = Path(program).exists() and os.sep not in program
    return [*python, program] if command is None or is_script else [command]
