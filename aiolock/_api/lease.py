"""What a holder has in hand."""

import asyncio
import sys
from collections.abc import Coroutine, Mapping
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from .._engine import acquire, renewal
from .._model import clock, timing
from .._model.errors import LossReason, Name
from .._model.options import WHOLE, Duration, LockOptions, as_reader, make_claim, seconds
from .._model.voucher import Voucher
from . import frames
from .frames import Task
from .hold import Hold

T = TypeVar("T")


class Lease:
    """Proof of holding a lock, for as long as `valid` is true.

    `valid`, `remaining` and `check()` read only the local clock and work from any thread.
    `async with lease:` guards a block and releases at its end, as `async with lock` does.
    """

    __slots__ = ("__weakref__", "_hold")

    def __init__(self, hold: Hold) -> None:
        self._hold = hold

    @property
    def name(self) -> Name:
        """The lock's name; for a multi-lock, the first in sorted order."""
        return self._hold.tickets[0].name

    @property
    def fence(self) -> int:
        """A number that is higher than that of every earlier holder of `name`."""
        return self._hold.tickets[0].fence

    @property
    def fences(self) -> Mapping[Name, int]:
        """The fence of each name."""
        return {ticket.name: ticket.fence for ticket in self._hold.tickets}

    @property
    def remaining(self) -> float:
        """Seconds that the lease stays valid if it is not renewed again."""
        if self._hold.released:
            return 0.0
        return max(min(ticket.valid_until for ticket in self._hold.tickets) - clock.now(), 0.0)

    @property
    def valid(self) -> bool:
        """Turns false before anyone else can enter, and stays false."""
        return self.remaining > 0

    @property
    def clean_up_time(self) -> float:
        """Seconds for clean-up: from the lease's end if it runs out, or from now if it is lost."""
        tickets, claim = self._hold.tickets, self._hold.tickets[0].claim
        from_now = min(ticket.clean_up_time() for ticket in tickets)
        if not (remaining := self.remaining):
            return from_now
        least = claim.margin - claim.ttl * timing.CLOCK_DRIFT - timing.CLEAN_UP_SPARE
        return max(from_now - remaining, least)  # There is more where `max_hold` ends it early.

    def check(self) -> None:
        """Raise LockLostError unless the lease is valid."""
        if error := self._hold.loss():
            raise error

    async def wait_lost(self) -> LossReason:
        """Wait until the lease is no longer valid, and return why."""
        hold = self._hold
        while not (error := hold.loss()):
            session = hold.tickets[0].session
            if session.is_closed() or session.loop is not asyncio.get_running_loop():
                # Only the lease's own loop announces its end, and that loop may close at any time.
                await asyncio.sleep(min(self.remaining, timing.BEAT))
            else:
                hold.ended = hold.ended or asyncio.Event()
                await hold.ended.wait()
        return error.reason

    async def extend(self, ttl: Duration | None = None) -> None:
        """Renew now. With `ttl`, the lease lasts at least that long from now, up to `max_hold`.

        Raises LockLostError or LockUnavailableError.
        """
        hold, valid_for = self._hold, None if ttl is None else seconds("ttl", ttl)
        self.check()
        if home := self._other_loop():
            return await _run_on(home, self.extend(ttl))
        if valid_for is None:
            await renewal.renew(hold.tickets)
        else:
            await renewal.extend(hold.backend, hold.tickets, valid_for)
        self.check()

    async def downgrade(self) -> None:
        """Turn a writer into a reader, with no other writer in between. It keeps its fence.

        Raises LockLostError, or LockUnavailableError, after which it must only read all the same.
        """
        self.check()
        if home := self._other_loop():
            return await _run_on(home, self.downgrade())
        tickets = self._hold.tickets
        claim = tickets[0].claim
        if claim.limit < WHOLE:
            raise RuntimeError(f"{self.name!r} is held by a permit, which is not a writer")
        if any(len(ticket.leases) > 1 for ticket in tickets):
            raise RuntimeError(
                f"lock {self.name!r} is held more than once, so cannot be downgraded"
            )
        await renewal.downgrade(tickets, as_reader(claim))
        self.check()

    async def release(self) -> None:
        """Give the lock up, from any task. A second call, or one after a loss, is harmless."""
        if home := self._other_loop():
            await _run_on(home, self.release())
        else:
            await acquire.release(self._hold.let_go(), patient=True)

    async def detach(self, ttl: Duration | None = None) -> str:
        """End this lease but keep the lock, and return a ticket for `adopt`.

        Nobody renews a detached lock: it must be adopted within `ttl` (by default the lock's own).
        Raises LockLostError, or LockUnavailableError, after which the lock is given up.
        """
        self.check()
        if home := self._other_loop():
            return await _run_on(home, self.detach(ttl))
        hold = self._hold
        if any(len(ticket.leases) > 1 for ticket in hold.tickets):
            raise RuntimeError(f"lock {self.name!r} is held more than once, so cannot be detached")
        old = hold.tickets[0].claim
        options: LockOptions = {"ttl": old.ttl if ttl is None else ttl, "renew": False}
        options |= {"min_hold": old.min_hold, "label": old.label, "owner": old.owner}
        claim = make_claim(old.weight, old.limit, options)
        hold.backend.check(claim)
        parked = await acquire.park(hold.backend, hold.let_go(), claim)
        return Voucher(parked, old.weight, old.limit, old.min_hold, old.label).dump()

    def __aenter__(self) -> Coroutine[Any, Any, Self]:
        # A plain function sees the calling task and frame, even if `wait_for` runs the coroutine.
        _, stream = frames.trail_from(sys._getframe(1))  # noqa: SLF001 (documented)
        return self._enter(asyncio.current_task(), stream)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._hold.leave_block(error)

    if not TYPE_CHECKING:  # A type checker should still reject `with`.

        def __enter__(self):
            raise TypeError(
                "this lease needs `async with`; in sync code take one from aiolock.sync.RedisLock"
            )

        def __exit__(self, *_):
            """Python looks for this before it calls `__enter__`."""

    def _other_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that keeps the lease, if not the caller's. Only it may touch the tickets."""
        session = self._hold.tickets[0].session
        if session.loop is asyncio.get_running_loop() or session.is_closed():
            return None
        if not session.loop.is_running():
            raise RuntimeError(
                f"the event loop that acquired lock {self.name!r} is stopped;"
                " use the lease on that loop, or close the loop and then release it"
            )
        return session.loop

    async def _enter(self, owner: Task | None, stream: FrameType | None) -> Self:
        hold, owner = self._hold, owner or asyncio.current_task()
        assert owner is not None
        if hold.in_block or hold.stream:
            raise RuntimeError(f"the lease on {self.name!r} is already in an `async with` block")
        if error := hold.loss():
            await self.release()  # No exit will follow, and Redis may still be keeping the name.
            raise error
        if owner.get_loop() is not hold.tickets[0].session.loop:
            raise RuntimeError(
                f"the lease on {self.name!r} can guard a block only on the event loop that"
                " acquired it; use check() and release(), or detach() and adopt()"
            )
        hold.enter_block(owner, stream)
        return self

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} fence={self.fence} valid={self.valid}>"


def _run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
