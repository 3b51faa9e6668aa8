"""A store for tests that needs no server. Needs the `testing` extra."""

import asyncio
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import monotonic
from typing import Any

from fakeredis import FakeAsyncRedis, FakeServer
from redis import exceptions

from ._backoff import Backoff
from ._errors import Name
from ._link import BURYING, Host, Link, Sender
from ._names import address
from ._primitives import AsyncRedisLock
from ._redis.channel import Channel
from ._redis.servers import Standalone
from ._session import sessions_of
from ._store import RedisStore
from ._ticket import HELD

__all__ = ["FakeStore"]


class FakeStore(RedisStore):
    """The real protocol on an in-memory Redis. It can be shared by threads and event loops."""

    def __init__(self, *, prefix: str | bytes = "") -> None:
        self._server = FakeServer()
        self._redis = FakeAsyncRedis(server=self._server)
        self._down = 0
        # fakeredis cannot wake a subscriber on another thread's loop, so waiters poll, and often.
        super().__init__(
            self._redis,
            prefix=prefix,
            replicas=0,
            notify=False,
            backoff=Backoff(0.001, 0.02),
        )

    def held_elsewhere(self, name: Name) -> "_Elsewhere":
        """Have another process hold `name` for a block: `async with`, or `with` in a sync test."""
        client = FakeAsyncRedis(server=self._server)
        other = RedisStore(client, prefix=self._prefix, replicas=0, notify=False)
        return _Elsewhere(AsyncRedisLock(other, name, ttl=86400, label="held elsewhere"))

    async def lose(self, name: Name) -> None:
        """Take `name` from its holders, and return once they know. Raises if there are none."""
        key = address(self._prefix, name)[1]
        holders = [
            ticket
            for session in sessions_of(self._identity)
            for ticket in list(session.tickets.values())
            if ticket.key == key and ticket.state is HELD
        ]
        if not await self.revoke(name, now=True):
            raise RuntimeError(f"nobody holds {name!r}, so nobody can lose it")
        for ticket in holders:
            ticket.session.loop.call_soon_threadsafe(ticket.ask)
        while any(monotonic() < ticket.valid_until for ticket in holders):
            await asyncio.sleep(0.001)

    @contextmanager
    def unavailable(self) -> Iterator[None]:
        """Fail acquires at once, and renewals until leases run out, for the length of the block."""
        self._down += 1
        try:
            yield
        finally:
            self._down -= 1

    def _connect(self, host: Host) -> Link:
        return _FakeChannel(host, self)


class _Elsewhere:
    def __init__(self, lock: AsyncRedisLock) -> None:
        self._lock = lock

    async def __aenter__(self) -> None:
        self._lease = await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        await self._lease.release()

    def __enter__(self) -> None:
        self._run(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self._run(self.__aexit__())

    @staticmethod
    def _run(step: Coroutine[Any, Any, None]) -> None:
        with ThreadPoolExecutor(1) as thread:  # this one may have a loop already
            thread.submit(asyncio.run, step).result()


class _FakeChannel(Channel):
    def __init__(self, host: Host, store: FakeStore) -> None:
        super().__init__(host, Standalone(store._redis), replicas=0, notify=False)
        self._store = store

    def submit(self, sender: Sender, verb: bytes) -> None:
        if self._store._down and verb not in BURYING:  # or a test would leak into the next
            error = exceptions.ConnectionError("FakeStore is unavailable")
            self._host.loop.call_soon(sender.answer, verb, error, monotonic())
        else:
            super().submit(sender, verb)
