"""What the routes share: the stores, the run in the path, and paging."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request

from layerwatch_proto import limits
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import RunRow

_Row = TypeVar("_Row")


async def _stores(request: Request) -> Stores:
    stores: Stores = request.app.state.stores
    return stores


TheStores = Annotated[Stores, Depends(_stores)]


def find_run(id: str, stores: TheStores) -> RunRow:
    run = stores.control.runs.find(id)
    if run is None:
        raise HTTPException(404, f"there is no run with the id {id[: limits.RUN_ID_CHARS]!r}")
    return run


TheRun = Annotated[RunRow, Depends(find_run)]
Count = Annotated[int | None, Query(ge=0, le=limits.LARGEST_COUNT)]
Name = Annotated[str | None, Query(max_length=limits.NAME_CHARS)]


@dataclass
class Paging:
    cursor: Annotated[str | None, Query(max_length=40, description="The last page's `next`.")] = (
        None
    )
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000

    def position(self, *start: int) -> tuple[int, ...]:
        """The cursor's numbers, or `start` on the first page."""
        if not self.cursor:
            return start
        numbers = self.cursor.split("-")
        if len(numbers) != len(start) or not all(n.isdecimal() and len(n) < 18 for n in numbers):
            raise HTTPException(422, "`cursor` is not the `next` of a page of this list")
        return tuple(map(int, numbers))

    def page(
        self, rows: Sequence[_Row], key: Callable[[_Row], object], show: Callable[[_Row], object]
    ) -> dict[str, Any]:
        """`rows` holds one more than the limit if another page follows."""
        following = str(key(rows[self.limit])) if len(rows) > self.limit else None
        return {"items": [show(row) for row in rows[: self.limit]], "next": following}


ThePaging = Annotated[Paging, Depends()]
