"""One process owns the stores, so a command asks the server if one is running."""

import json
from contextlib import closing, nullcontext
from pathlib import Path

import httpx

from layerwatch_server._errors import StartupError
from layerwatch_server._store.access import AccessStore
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.folder import NOTE_FILE, LockedError, open_folder, require_data_folder
from layerwatch_server._upkeep import backup


def back_up(data: Path, target: Path, store: Address | None) -> None:
    require_data_folder(data)
    try:
        with open_folder(data, store) as stores, closing(AccessStore(data)) as access:
            backup.write(stores, access, target, nullcontext())
    except LockedError:
        _ask_server(data, target)


def _ask_server(data: Path, target: Path) -> None:
    try:
        note = json.loads((data / NOTE_FILE).read_bytes())
        response = httpx.post(
            f"{note['url']}/operator/backup",
            json={"folder": str(target)},
            headers={"X-Operator": note["operator"]},
            timeout=httpx.Timeout(10, read=None),
            trust_env=False,
        )
    except (OSError, httpx.TransportError) as error:
        raise StartupError(f"a server holds {data}, but cannot be asked: {error}") from None
    if not response.is_success:
        raise StartupError(response.json()["detail"])
