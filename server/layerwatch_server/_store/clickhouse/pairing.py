"""The note in a data folder that says which ClickHouse database holds its records.

Rows name their run and series by the folder's numbers, so they mean nothing beside another.
"""

from pathlib import Path
from typing import Self

import msgspec

from layerwatch_server._errors import StartupError
from layerwatch_server._store.disk import sync

FILE_NAME = "clickhouse.json"


class Pairing(msgspec.Struct):
    """The tie between a data folder and its ClickHouse database, as `clickhouse.json` holds it."""

    # Random. The database holds it too.
    id: str
    place: str
    # False until the database has all that DuckDB had.
    is_whole: bool

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        try:
            return msgspec.json.decode((folder / FILE_NAME).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StartupError(
                f"{folder / FILE_NAME} cannot be read ({error}): delete it, and the next start "
                "with --store writes it anew"
            ) from None

    def save(self, folder: Path) -> None:
        draft = folder / f"{FILE_NAME}.new"
        draft.write_bytes(msgspec.json.encode(self))
        sync(draft)
        draft.replace(folder / FILE_NAME)
        sync(folder)
