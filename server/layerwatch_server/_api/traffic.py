"""Shares the server among callers: a rate of requests, and turns at the costly routes."""

import asyncio
import math
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from fastapi import HTTPException, Request

_BURST_SECONDS = 10.0
_MOST_CALLERS = 10_000
_PATIENCE_SECONDS = 45.0
_MOST_WAITING = 64


class BrokenAnswerError(Exception):
    """Why an answer that has begun is given up."""


class RateLimiter:
    """Limits each caller's rate of requests, on the event loop.

    For each caller, it keeps when the requests so far would have been paid off at that rate.
    """

    def __init__(self) -> None:
        self._paid_at: dict[str, float] = {}

    def charge(self, caller: str, per_second: float) -> None:
        now = time.monotonic()
        paid_at = max(self._paid_at.pop(caller, now), now)
        wait = paid_at - now - _BURST_SECONDS
        self._paid_at[caller] = paid_at + (wait <= 0) / per_second
        if len(self._paid_at) > _MOST_CALLERS:
            del self._paid_at[next(iter(self._paid_at))]
        if wait > 0:
            cause = f"a caller may make {per_second:g} requests a second"
            raise HTTPException(429, cause, {"Retry-After": str(math.ceil(wait))})


class _CallerSlots(asyncio.Semaphore):
    """One caller's slots in a `ConcurrencyLimit`, and how many requests hold or await them."""

    requests = 0


class ConcurrencyLimit:
    """A route dependency that limits the requests under way, in all and for each caller.

    A request holds its slot until its answer has been sent. It runs on the event loop.
    """

    def __init__(self, what: str, in_all: int, each: int) -> None:
        self._busy = f"the server runs {in_all} {what} at a time, and {each} for one caller"
        self._all = asyncio.Semaphore(in_all)
        self._each = each
        self._shares: weakref.WeakValueDictionary[str, _CallerSlots] = weakref.WeakValueDictionary()

    async def __call__(self, request: Request) -> AsyncIterator[None]:
        share = self._shares.setdefault(request.state.caller, _CallerSlots(self._each))
        refusal = HTTPException(429, self._busy, {"Retry-After": "5"})
        if share.requests >= _MOST_WAITING:
            raise refusal
        share.requests += 1
        try:
            async with AsyncExitStack() as held:
                try:
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await held.enter_async_context(share)
                        await held.enter_async_context(self._all)
                except TimeoutError:
                    raise refusal from None
                yield
        finally:
            share.requests -= 1
