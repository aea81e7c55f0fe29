"""One process owns the stores, so a command asks the server if one is running."""

import json
from contextlib import closing, nullcontext
from pathlib import Path

import httpx
import msgspec

from layerwatch_server._errors import StartupError
from layerwatch_server._store.access import AccessStore
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.folder import NOTE_FILE, LockedError, open_folder, require_data_folder
from layerwatch_server._upkeep import backup
from layerwatch_server._upkeep.check import Findings, check_stopped


def back_up(data: Path, target: Path, store: Address | None) -> None:
    require_data_folder(data)
    try:
        with open_folder(data, store) as stores, closing(AccessStore(data)) as access:
            backup.write(stores, access, target, nullcontext())
    except LockedError:
        _ask_server(data, "backup", {"folder": str(target)})


def check(data: Path, store: Address | None) -> Findings:
    require_data_folder(data)
    try:
        return check_stopped(data, store)
    except LockedError:
        return msgspec.json.decode(_ask_server(data, "check", {}), type=Findings)


def _ask_server(data: Path, command: str, body: dict[str, str]) -> bytes:
    try:
        note = json.loads((data / NOTE_FILE).read_bytes())
        response = httpx.post(
            f"{note['url']}/operator/{command}",
            json=body,
            headers={"X-Operator": note["operator"]},
            timeout=httpx.Timeout(10, read=None),
            trust_env=False,
        )
    except (OSError, ValueError, KeyError, httpx.TransportError) as error:
        raise StartupError(f"a server holds {data}, but cannot be asked: {error}") from None
    if not response.is_success:
        raise StartupError(response.json()["detail"])
    return response.content
