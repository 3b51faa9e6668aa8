"""What a holder has in hand."""

import asyncio
import weakref
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

import anyio

from . import _holds
from ._acquire import leave, take
from ._call import call
from ._errors import LockLostError, LossReason, Name
from ._guard import Guard
from ._link import RENEW
from ._options import Claim, Duration, LockOptions, make_claim
from ._store import Store
from ._ticket import GONE, Ticket
from ._voucher import Voucher


class Lease:
    """Proof of holding a lock, for as long as `valid` is true.

    `valid`, `remaining` and `check()` read only the local clock and work from any thread.
    """

    __slots__ = (
        "__weakref__", "_cancelling", "_claim", "_ended", "_guard", "_in_block", "_lock", "_owner",
        "_released", "_report", "_store", "_tickets",
    )  # fmt: skip

    def __init__(
        self,
        store: Store,
        claim: Claim,
        tickets: Sequence[Ticket],
        lock: object,
        owner: asyncio.Task[Any],
        in_block: bool,
    ) -> None:
        self._store = store
        self._claim = claim
        self._tickets = tickets
        self._lock = lock
        self._owner = owner
        self._in_block = in_block
        self._cancelling = owner.cancelling()
        self._released = False
        self._guard: Guard | None = None
        self._ended: asyncio.Event | None = None
        self._report: Callable[[LossReason | None], None] | None = None
        reference = weakref.ref(self)  # weak, so that a ticket can tell when it is abandoned
        for ticket in tickets:
            if claim.max_hold and not ticket.holders:
                ticket.limit(claim.max_hold)
            ticket.holders.append(reference)
        _holds.add(self)

    @property
    def name(self) -> Name:
        """The lock's name; for a multi-lock, the first in sorted order."""
        return self._tickets[0].name

    @property
    def fence(self) -> int:
        """A number that is higher than that of every earlier holder of `name`."""
        return self._tickets[0].fence

    @property
    def fences(self) -> Mapping[Name, int]:
        """The fence of each name."""
        return {ticket.name: ticket.fence for ticket in self._tickets}

    @property
    def remaining(self) -> float:
        """Seconds that the lease stays valid if it is not renewed again."""
        if self._released:
            return 0.0
        return max(min(ticket.valid_until for ticket in self._tickets) - monotonic(), 0.0)

    @property
    def valid(self) -> bool:
        """Turns false before anyone else can enter, and stays false."""
        return self.remaining > 0

    def check(self) -> None:
        """Raise LockLostError unless the lease is valid."""
        if error := self._loss():
            raise error

    async def wait_lost(self) -> LossReason:
        """Wait until the lease is no longer valid, and return why."""
        while not (error := self._loss()):
            self._ended = self._ended or asyncio.Event()
            await self._ended.wait()
        return error.reason

    async def extend(self) -> None:
        """Renew for another `ttl` now. Raises LockLostError or LockUnavailableError."""
        for ticket in self._tickets:
            self.check()
            request = await call(ticket.session, RENEW, ticket.address, ticket.id, ticket.terms)
            ticket.answered_holding(request.reply.result(), request.sent, renewed=True)
        self.check()

    async def release(self) -> None:
        """Give the lock up, from any task. A second call, or one after a loss, is harmless."""
        session = self._tickets[0].session
        if (home := session.loop) is not asyncio.get_running_loop() and not session.closed:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.release(), home))
        else:
            await leave(self._let_go(), patient=True)

    async def detach(self, ttl: Duration | None = None) -> str:
        """End this lease but keep the lock, and return a ticket for `adopt`.

        Nobody renews a detached lock: it must be adopted within `ttl` (by default the lock's own).
        Raises LockLostError, or LockUnavailableError, after which the lock is given up.
        """
        self.check()
        if any(len(ticket.holders) > 1 for ticket in self._tickets):
            raise RuntimeError(f"lock {self.name!r} is held more than once, so cannot be detached")
        old = self._tickets[0].claim
        options: LockOptions = {"ttl": old.ttl if ttl is None else ttl, "renew": False}
        options |= {"min_hold": old.min_hold, "label": old.label}
        claim = make_claim(old.weight, old.limit, options)
        self._store._check(claim)
        tickets = self._let_go()
        parked: list[Ticket] = []
        try:
            for ticket in tickets:
                source = (ticket.id, ticket.fence)
                parked.append(await take(self._store, ticket.address, claim, 0, source))
        except BaseException:
            for ticket in (*tickets, *parked):
                ticket.leave(withdraw=True)
            raise
        for ticket in (*tickets, *parked):
            ticket.finish()
            ticket.loss = None  # a renewal sent behind the adoption finds the old id gone
        holds = [(ticket.name, ticket.id, ticket.fence) for ticket in parked]
        return Voucher(holds, old.weight, old.limit, old.min_hold, old.label).dump()

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} fence={self.fence} valid={self.valid}>"

    def _loss(self) -> LockLostError | None:
        now = monotonic()
        for ticket in self._tickets:
            if now >= ticket.valid_until:
                return LockLostError(ticket.name, ticket.lapse(), ticket.fence)
        return LockLostError(self.name, LossReason.RELEASED, self.fence) if self._released else None

    def _on_loss(self, ticket: Ticket) -> None:
        if self._ended:
            self._ended.set()
        if self._in_block and self._claim.cancel_on_loss and not self._guard:
            self._guard = Guard(self._owner, ticket.grace())

    def _let_go(self) -> list[Ticket]:
        """End the lease here. Returns the tickets that no other lease shares."""
        if self._released:
            if self._report:
                self._report(None)
            return []
        now, reference, unshared, loss = monotonic(), weakref.ref(self), [], None
        for ticket in self._tickets:
            if ticket.session.closed and ticket.state is not GONE:
                ticket.move_to(self._store._session())  # its own loop has ended
            if now >= ticket.valid_until:  # perhaps unnoticed, because the loop was blocked
                loss = ticket.lapse()
                ticket.lose(loss)
            ticket.holders.remove(reference)
            if not ticket.holders:
                unshared.append(ticket)
        self._released = True
        _holds.remove(self)
        if self._ended:
            self._ended.set()
        if self._report:
            self._report(loss)
        return unshared

    async def _exit(self, error: BaseException | None) -> None:
        """Leave an `async with` block that ended with `error`."""
        self._in_block = False
        tickets = self._let_go()
        stopped = self._guard is not None and self._guard.stop()
        if isinstance(error, asyncio.CancelledError):
            if stopped and self._owner.cancelling() <= self._cancelling:
                error = None  # it was only us
            with anyio.CancelScope(shield=True):  # an anyio scope would cancel this await too
                await leave(tickets)
        elif isinstance(error, GeneratorExit):  # a coroutine that is being collected cannot await
            for ticket in tickets:
                ticket.leave()
        else:
            await leave(tickets, patient=True)
        if error is None:
            for ticket in self._tickets:
                if ticket.loss:
                    raise LockLostError(ticket.name, ticket.loss, ticket.fence)
