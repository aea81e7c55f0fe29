"""The runs that the launcher begins in one process."""

import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from layerwatch._base import places
from layerwatch._base.notices import one_line
from layerwatch._launcher import command_line
from layerwatch._launcher.launch import Launch
from layerwatch._launcher.patches import before

if TYPE_CHECKING:
    from layerwatch import Run

# How long the first step waits to hear where the dashboard is.
_ANSWER_SECONDS = 2.0


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        print(f"layerwatch: {one_line(text, 1000)}", file=sys.stderr, flush=True)


class Runs:
    """Calls `watch` with the command's options, and tells the user."""

    of_process: "Runs | None" = None

    def __init__(self, launch: Launch) -> None:
        self.options = launch.options
        self.has_found = False
        # Why nothing has been found so far.
        self.obstacle = "the program made no optimizer, and called no `backward`"
        # The program calls `watch` itself.
        self.is_left_alone = False
        # Whether the latest run is that of a trainer's callback.
        self.is_trainers = False
        self.latest_config: dict[str, Any] = {}
        self._launch = launch
        self._latest: Run | None = None
        self._count = 0
        self._server: tuple[str, str] | None = None
        self._own_call = threading.local()

    @property
    def latest(self) -> "Run | None":
        """The one that has begun or stepped last, unless it is closed."""
        return None if self._latest is None or self._latest._is_closed else self._latest

    def note_step(self, run: "Run") -> None:
        self._latest, self.is_trainers = run, False

    def give_way_to_watch(self, module: ModuleType) -> None:
        before(module, "watch", self._on_watch)

    def begin(
        self, model: Any, optimizer: Any, found: Mapping[str, Any], what: str
    ) -> "Run | None":
        """`found` holds the options that are known from the program. None if `watch` refuses."""
        self._note_found()
        options = self._options_with(found)
        self.latest_config = options["config"]
        run = self._watch(model, optimizer, options, what)
        if run is not None and run._rank == 0 and self._server is not None:
            say(f"watching {what} as run {run.name!r}: {_place_of(run)}{self._server[1]}")
        return run

    def resume(self, model: Any, optimizer: Any, options: Mapping[str, Any]) -> "Run | None":
        return self._watch(model, optimizer, {**self.options, **options}, options["name"])

    def _watch(
        self, model: Any, optimizer: Any, options: dict[str, Any], what: str
    ) -> "Run | None":
        self._own_call.is_on = True
        try:
            import torch

            from layerwatch._run.watch import watch
            from layerwatch._torch.modes import isolated

            self._server = self._server or _chosen_server(self.options)
            options["server"] = self._server[0]
            # This is inside a call of the model, under whichever modes the program has on.
            with torch.inference_mode(False), isolated():
                run = watch(model, optimizer, **options)
        except (TypeError, ValueError, ImportError, RuntimeError, OSError) as error:
            say(f"not watching {what}: {error}")
            return None
        finally:
            self._own_call.is_on = False
        self.note_step(run)
        return run

    def _options_with(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """The user's count, but a trainer that resumes knows best at which step it is."""
        self._count += 1
        known = {key: value for key, value in found.items() if value}
        options = {"name": _program_name(), **known, **self.options}
        for key in ("name", "id") if self._count > 1 else ():
            if key in self.options or (key == "name" and key not in known):
                options[key] = f"{options[key]}-{self._count}"
        configs = (command_line.config(), known.get("config", {}), self.options.get("config", {}))
        options["config"] = {key: each[key] for each in configs for key in each}
        return options | {key: known[key] for key in known.keys() & {"start_step"}}

    def _on_watch(self, *args: object, **kwargs: object) -> None:
        from layerwatch._run.watch import Beside

        is_adapters = bool(args) and isinstance(args[0], Beside)
        if not (is_adapters or getattr(self._own_call, "is_on", False)):
            self.is_left_alone, self._latest = True, None
            self._note_found()

    def _note_found(self) -> None:
        self.has_found = True
        self._launch.note_found()


def _program_name() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    name = Path(sys.argv[0]).stem if spec is None else spec.name.removesuffix(".__main__")
    return name if name.strip("-") and name not in ("-c", "__main__") else "run"


def _chosen_server(options: Mapping[str, Any]) -> tuple[str, str]:
    """The argument for `watch`, and what the user should know about it."""
    from layerwatch._transport import local_server
    from layerwatch_proto.extras import MissingExtraError

    server = options.get("server") or places.named_server()
    if server is None and local_server.find_shared() is None and _is_default_usable(options):
        return places.DEFAULT_SERVER, ""
    if server not in (None, places.LOCAL):
        return str(server), ""
    try:
        started = local_server.ensure_quietly()
    except (MissingExtraError, RuntimeError) as error:
        return places.OFFLINE, f", since {error}"
    return places.LOCAL, f" (the local server keeps running: kill {started.pid} stops it)"


def _is_default_usable(options: Mapping[str, Any]) -> bool:
    """Another user's server takes a token, or else would show them this user's runs."""
    from layerwatch_proto import limits, loopback

    address = ("127.0.0.1", limits.DEFAULT_INGEST_PORT)
    if (is_own := loopback.is_own_listener(*address)) is not None and not places.token(
        options.get("token")
    ):
        return is_own
    with suppress(OSError), socket.create_connection(address, 1):
        return True
    return False


def _place_of(run: "Run") -> str:
    from layerwatch_proto import tickets

    sender = run._sender
    if sender.dashboard is None:
        return "its records wait on disk for `layerwatch sync`"
    run.flush(_ANSWER_SECONDS)
    own = places.url(None)
    return tickets.link(
        own or sender.dashboard, run.id, None if own else sender.owner_token, sys.stderr
    )
