"""One process of a fleet runs something; when it stops, another takes over."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Self, Unpack

import anyio

from ._backoff import Backoff
from ._errors import LockLostError, Name
from ._guard import Guard
from ._lease import Lease
from ._options import LockOptions
from ._primitives import AsyncRedisLock
from ._store import Client, Store
from ._telemetry import log

_PAUSE = Backoff(0.1, 10)
_STEADY = 10.0  # seconds of leading after which a failure starts the pauses afresh
_CLEAN_UP = 10.0  # seconds for `run` to end at exit, before every await of it is cancelled


class LeaderElection:
    """Campaigns in the background for as long as its `async with` block lasts.

    `run(lease)` runs while this process leads, and is cancelled when it no longer does. If it
    returns or raises, the process resigns, pauses and campaigns again.
    """

    def __init__(
        self,
        store: Store | Client,
        name: Name,
        *,
        run: Callable[[Lease], Awaitable[object]],
        **options: Unpack[LockOptions],
    ) -> None:
        if not callable(run):
            raise TypeError(f"run must be an async function that takes the lease, not {run!r}")
        if "wait" in options:
            raise TypeError("wait= does not apply: a candidate waits until it leads")
        self._lock = AsyncRedisLock(store, name, **options | {"wait": None})
        self._name = name
        self._run = run
        self._lease: Lease | None = None
        self._campaign: asyncio.Task[None] | None = None

    @property
    def is_leader(self) -> bool:
        lease = self._lease
        return lease is not None and lease.valid

    async def __aenter__(self) -> Self:
        if self._campaign:
            raise RuntimeError(f"the election for {self._name!r} is already running")
        self._campaign = asyncio.create_task(self._stand(), name=f"aiolock leader {self._name!r}")
        return self

    async def __aexit__(self, *_: object) -> None:
        campaign, self._campaign = self._campaign, None
        assert campaign
        Guard(campaign, _CLEAN_UP)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([campaign])

    async def _stand(self) -> None:
        failures = 0
        while self._campaign is asyncio.current_task():  # `run` may swallow the cancellation
            elected = None
            try:
                async with self._lock as self._lease:
                    elected = monotonic()
                    await self._run(self._lease)
            except LockLostError as error:
                log.warning("no longer the leader for %r: %s", self._name, error)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                log.exception("the leader's work for %r awaited a cancelled task", self._name)
            except Exception:
                log.exception("%s for %r failed", "work" if elected else "campaign", self._name)
            if elected and monotonic() > elected + _STEADY:
                failures = 0
            if self._campaign is asyncio.current_task():
                await asyncio.sleep(_PAUSE.delay(failures))
                failures += 1
