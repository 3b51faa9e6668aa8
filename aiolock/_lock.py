"""The calls that every kind of lock shares."""

import asyncio
import math
from collections.abc import Coroutine, Sequence
from enum import Enum
from time import monotonic
from types import TracebackType
from typing import Any

from . import _holds, _telemetry
from ._acquire import take, withdraw
from ._call import call
from ._errors import LockBusyError
from ._lease import Lease
from ._link import PEEK
from ._names import Address
from ._options import Claim, Duration, patience
from ._store import Store
from ._ticket import Ticket


class Default(Enum):
    WAIT = "the lock's own wait"


class BaseLock:
    """A description of a lock. It can be built outside any loop and shared by any tasks."""

    def __init__(self, store: Store, addresses: Sequence[Address], claim: Claim) -> None:
        store._check(claim)
        self._store = store
        self._addresses = addresses
        self._claim = claim
        self._blocks: dict[_holds.Task | None, list[Lease]] = {}

    # These are plain functions so that they see the calling task, and not the child task that
    # `wait_for` or `gather` runs their coroutine in.

    def acquire(self, wait: Duration | Default | None = Default.WAIT) -> Coroutine[Any, Any, Lease]:
        """Wait for the lock. Raises LockBusyError or LockUnavailableError.

        Nothing is cancelled if the lease is lost: the caller checks it.
        """
        seconds = self._claim.wait if wait is Default.WAIT else patience(wait)
        return self._enter(_caller(), seconds, False)

    def try_acquire(self, wait: Duration | None = 0) -> Coroutine[Any, Any, Lease | None]:
        """Like `acquire`, but gives None when the lock is busy. An outage still raises."""
        return self._try(_caller(), patience(wait))

    def release(self) -> Coroutine[Any, Any, None]:
        """Release what the calling task acquired through this object, or raise RuntimeError."""
        return self._release(_caller())

    async def locked(self) -> bool:
        """Whether anyone holds the name (for a multi-lock, any of them) at this moment."""
        for address in self._addresses:
            if (await call(self._store._session(), PEEK, address)).fields != [b"free"]:
                return True
        return False

    def __aenter__(self) -> Coroutine[Any, Any, Lease]:
        return self._enter(asyncio.current_task(), self._claim.wait, True)

    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        owner = _caller()
        if owner not in self._blocks:
            owner = self._stranded_owner()
        leases = self._blocks[owner]
        lease = leases.pop()
        if not leases:
            del self._blocks[owner]
        return lease._exit(error)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {', '.join(repr(a[0]) for a in self._addresses)}>"

    def _enter(
        self, owner: _holds.Task | None, wait: float | None, in_block: bool
    ) -> Coroutine[Any, Any, Lease]:
        if _telemetry.observer:
            return self._observed(_telemetry.observer, owner, wait, in_block)
        return self._acquire(owner, wait, in_block)

    async def _acquire(
        self, owner: _holds.Task | None, wait: float | None, in_block: bool
    ) -> Lease:
        """Take the names in order, which is why two multi-locks cannot deadlock."""
        owner = owner or asyncio.current_task()
        assert owner is not None
        store, claim = self._store, self._claim
        deadline = math.inf if wait is None else monotonic() + wait
        while True:
            tickets: list[Ticket] = []
            try:
                for address in self._addresses:
                    own = _holds.of(owner, store._origin, address[1])
                    shared = own and _holds.nest(own, claim, in_block=in_block, waits=wait != 0)
                    tickets.append(shared or await self._take(address, deadline))
            except BaseException as error:
                await withdraw([ticket for ticket in tickets if not ticket.holders], error)
                raise
            if len(tickets) == 1 or all(monotonic() < ticket.valid_until for ticket in tickets):
                break
            # An early name was lost during the wait for a later one.
            await withdraw([ticket for ticket in tickets if not ticket.holders])
            if monotonic() >= deadline:
                raise LockBusyError(tickets[-1].name, wait)
        lease = Lease(store, claim, tickets, self, owner, in_block)
        if in_block:
            self._blocks.setdefault(owner, []).append(lease)
        return lease

    def _take(self, address: Address, deadline: float) -> Coroutine[Any, Any, Ticket]:
        return take(self._store, address, self._claim, deadline)

    async def _observed(
        self,
        observer: _telemetry.Observer,
        owner: _holds.Task | None,
        wait: float | None,
        in_block: bool,
    ) -> Lease:
        name, label = self._addresses[0][0], self._claim.label
        with observer.waiting(name, label):
            lease = await self._acquire(owner, wait, in_block)
        lease._report = observer.holding(name, label, lease.fence, block=in_block)
        return lease

    async def _try(self, owner: _holds.Task | None, wait: float | None) -> Lease | None:
        try:
            return await self._enter(owner, wait, False)
        except LockBusyError:
            return None

    async def _release(self, owner: _holds.Task | None) -> None:
        name, key, _ = self._addresses[0]
        for lease in reversed((owner and _holds.of(owner, self._store._origin, key)) or {}):
            if lease._lock is self:
                return await lease.release()
        raise RuntimeError(
            f"this task has not acquired {name!r} through this lock object;"
            " to release from another task, call release() on the lease"
        )

    def _stranded_owner(self) -> _holds.Task | None:
        """Whose block another task is leaving, as fixtures and generators' finalizers do."""
        for owner in self._blocks:
            if len(self._blocks) == 1 or (owner and owner.done()):
                return owner
        raise RuntimeError(f"{self!r} is being left by a task that did not enter it")


def _caller() -> _holds.Task | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # asyncio.run(lock.acquire())
        return None
