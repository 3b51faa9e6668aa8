"""The kinds of lock. Each only turns its arguments into names and a claim."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Unpack

from .._engine.acquire import take_over
from .._engine.backend import Backend
from .._engine.live_ticket import LiveTicket
from .._model.errors import Name
from .._model.ids import owner_in
from .._model.names import address, sorted_addresses
from .._model.options import WHOLE, LockOptions, count, make_claim
from .._model.voucher import Voucher
from .hold import Hold
from .inspect import inspect
from .lease import Lease
from .lock import BaseLock
from .stores import Client, Store, backend_of

_PLAIN = make_claim(WHOLE, WHOLE, {})


class AsyncRedisLock(BaseLock):
    """One holder at a time, across every process that uses the same Redis and name.

    `async with lock as lease:` waits its turn, keeps the lock renewed, and releases it. It raises
    LockBusyError or LockUnavailableError if the block never ran, and LockLostError if the lease
    ended under it. The name is the Redis key. See `LockOptions` for the options.
    """

    def __init__(self, store: Store | Client, name: Name, **options: Unpack[LockOptions]) -> None:
        backend = backend_of(store)
        claim = make_claim(WHOLE, WHOLE, options) if options else _PLAIN
        super().__init__(backend, (address(backend.prefix, name),), claim)


class AsyncRedisSemaphore(BaseLock):
    """Holders whose weights add up to at most `limit`, served in order."""

    def __init__(
        self,
        store: Store | Client,
        name: Name,
        *,
        limit: int,
        weight: int = 1,
        **options: Unpack[LockOptions],
    ) -> None:
        if count("weight", weight) > count("limit", limit):
            raise ValueError(f"weight {weight} is above limit {limit}, so could never be granted")
        backend = backend_of(store)
        super().__init__(
            backend, (address(backend.prefix, name),), make_claim(weight, limit, options)
        )

    async def available(self) -> int:
        """The limit less the weight that is held at this moment. Waiters come before a newcomer."""
        lock = await inspect(self._backend, self._addresses[0], waiters=False)
        limit = self._claim.limit
        held = sum(h.weight or (1 if h.mode == "read" else limit) for h in lock.holders)
        return 0 if lock.foreign else max(limit - held, 0)


class AsyncRedisRWLock:
    """Many readers or one writer, served in order. A plain lock on the name is a writer."""

    def __init__(self, store: Store | Client, name: Name, **options: Unpack[LockOptions]) -> None:
        self._backend = backend_of(store)
        self._addresses = (address(self._backend.prefix, name),)
        self._options = options
        self._reader = self._side(1, options)
        self._writer = self._side(WHOLE, options)

    def read(self, **options: Unpack[LockOptions]) -> BaseLock:
        """The shared side. Options given here override the constructor's."""
        return self._side(1, self._options | options) if options else self._reader

    def write(self, **options: Unpack[LockOptions]) -> BaseLock:
        """The exclusive side. Options given here override the constructor's."""
        return self._side(WHOLE, self._options | options) if options else self._writer

    async def locked(self) -> bool:
        """Whether any reader or writer holds the name at this moment."""
        return await self._writer.locked()

    def _side(self, weight: int, options: LockOptions) -> BaseLock:
        return BaseLock(self._backend, self._addresses, make_claim(weight, WHOLE, options))


class LockOfNames(BaseLock):
    """An exclusive claim that is given several names."""

    _max_names: int
    _needs_take = True

    def __init__(
        self, store: Store | Client, names: Iterable[Name], **options: Unpack[LockOptions]
    ) -> None:
        backend = backend_of(store)
        addresses = sorted_addresses(backend.prefix, names, self._max_names)
        super().__init__(backend, addresses, make_claim(WHOLE, WHOLE, options))


class AsyncRedisMultiLock(LockOfNames):
    """All of `names` or none, under one deadline and without deadlock, whatever their order."""

    _max_names = 10_000


class _Adoption(BaseLock):
    _needs_take = True

    def __init__(self, backend: Backend, voucher: Voucher, options: LockOptions) -> None:
        inherited: LockOptions = {"min_hold": voucher.min_hold, "label": voucher.label}
        inherited["owner"] = owner_in(voucher.holds[0][1])
        claim = make_claim(voucher.weight, voucher.limit, inherited | options | {"wait": 0})
        super().__init__(
            backend, [address(backend.prefix, hold[0]) for hold in voucher.holds], claim
        )
        self._sources = [(ticket_id, fence) for _, ticket_id, fence in voucher.holds]

    async def _take(self, hold: Hold, wait: float | None, deadline: float) -> Sequence[LiveTicket]:
        return await take_over(self._backend, self._addresses, self._claim, self._sources)


def adopt(
    store: Store | Client, ticket: str | bytes, **options: Unpack[LockOptions]
) -> AbstractAsyncContextManager[Lease, None]:
    """Take over a lock from `await lease.detach()`, with its fence.

    A ticket works once: entering with a used or expired one raises LockLostError. A garbled one
    raises ValueError.
    """
    return _Adoption(backend_of(store), Voucher.load(ticket), options)
