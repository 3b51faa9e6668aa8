"""The calls that every kind of lock shares."""

import asyncio
import math
import sys
from collections.abc import Awaitable, Coroutine, Sequence
from enum import Enum
from inspect import CO_COROUTINE
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from .._engine import telemetry
from .._engine.acquire import take, take_all, withdraw
from .._engine.backend import Backend
from .._engine.live_ticket import LiveTicket
from .._model import clock
from .._model.errors import LockBusyError
from .._model.messages import WAIT
from .._model.names import Address
from .._model.options import Claim, Duration, patience
from . import blocks, frames, nesting
from .blocks import ByHand
from .frames import Task
from .hold import Hold, Place, holds_at, owners_at
from .lease import Lease
from .owners import Owner, acting_for, kind_of

_frame = sys._getframe  # noqa: SLF001 (documented, despite its name)


class Default(Enum):
    WAIT = "the lock's own wait"


class BaseLock:
    """A description of a lock. It can be built outside any loop and shared by any tasks."""

    _needs_take = False  # A subclass that overrides `_take`, or has several names, must set this.

    def __init__(self, backend: Backend, addresses: Sequence[Address], claim: Claim) -> None:
        backend.check(claim)
        self._backend = backend
        self._addresses = addresses
        self._claim = claim
        self._statements: blocks.Statements = {}
        self._by_hand: dict[Hold, ByHand] = {}

    # These are plain functions so that they see the calling task and frame, and not the child task
    # that `wait_for` or `gather` runs their coroutine in.

    def acquire(self, wait: Duration | Default | None = Default.WAIT) -> Coroutine[Any, Any, Lease]:
        """Wait for the lock. Raises LockBusyError or LockUnavailableError.

        Nothing is cancelled if the lease is lost: the caller checks it.
        """
        return self._enter(_caller(), self._claim.wait if wait is Default.WAIT else patience(wait))

    def try_acquire(self, wait: Duration | None = 0) -> Coroutine[Any, Any, Lease | None]:
        """Like `acquire`, but gives None when the lock is busy. An outage still raises."""
        return self._try(_caller(), patience(wait))

    def release(self) -> Coroutine[Any, Any, None]:
        """Release what the calling task acquired through this object, or raise RuntimeError."""
        return self.release_for(_caller())

    async def locked(self) -> bool:
        """Whether anyone holds the name (for a multi-lock, any of them) at this moment."""
        return any(await self._backend.are_taken(self._addresses))

    def __aenter__(self) -> Coroutine[Any, Any, Lease]:
        frame = _frame(1)
        statement = frames.at_async_with(frame)
        if statement and frame.f_code.co_flags & CO_COROUTINE:
            # The usual case: such a block cannot leave its task, so its frame says it all.
            return self._enter(None, self._claim.wait, frame)
        trail, stream = frames.trail_from(frame)
        entry = frame if statement else ByHand(frames.wrapper_of(frame), trail)
        return self._enter(_caller(), self._claim.wait, entry, stream)

    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        frame = _frame(1)
        hold = self._statements.get(frame)
        # An error that is being handled would be missing from the context of a LockLostError.
        went_well = error is None and sys.exception() is None
        if went_well and hold and not hold.outer and (confirmation := hold.leave_at_once()):
            del self._statements[frame]
            return confirmation  # type: ignore[return-value]  # The statement only awaits it.
        return blocks.pop(self._statements, self._by_hand, frame, self).leave_block(error)

    if not TYPE_CHECKING:  # A type checker should still reject `with`.

        def __enter__(self):
            kind = type(self).__name__
            twin = kind.removeprefix("Async") if kind.startswith("AsyncRedis") else None
            twin = twin or ("adopt" if kind == "_Adoption" else "RedisRWLock")
            raise TypeError(f"this lock needs `async with`; in sync code use aiolock.sync.{twin}")

        def __exit__(self, *_):
            """Python looks for this before it calls `__enter__`."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {', '.join(repr(a[0]) for a in self._addresses)}>"

    async def _enter(
        self,
        task: Task | None,
        wait: float | None,
        entry: FrameType | ByHand | None = None,
        stream: FrameType | None = None,
        hold: Hold | None = None,
    ) -> Lease:
        """Wait until a hold has its tickets. `entry` is where its `async with` began."""
        backend, claim, address = self._backend, self._claim, self._addresses[0]
        session = backend.session()
        if hold is None:
            owner = acting_for.get() or task or asyncio.current_task(session.loop)
            assert owner is not None
            hold = Hold(self, backend, claim, owner, entry is not None, stream)
        deadline = math.inf if wait is None else clock.now() + wait
        try:
            if observer := telemetry.observer:
                with observer.waiting(address[0], claim.label):
                    hold.begin(await self._take(hold, wait, deadline))
                fence = hold.tickets[0].fence
                hold.report = observer.holding(address[0], claim.label, fence, block=hold.in_block)
            elif self._needs_take or (hold.loop, backend.origin, address[1]) in holds_at:
                hold.begin(await self._take(hold, wait, deadline))
            else:  # The first attempt mostly succeeds, and is quicker without a second coroutine.
                first = LiveTicket(backend, address, claim, WAIT, deadline, session)
                try:
                    await first.outcome
                except BaseException as error:
                    await withdraw([first], error)
                    raise
                if first.may_enter():
                    hold.begin([first])
                else:
                    hold.begin(await take(backend, address, claim, deadline, first))
        except LockBusyError as busy:
            key = next((key for name, key, _ in self._addresses if name == busy.name), b"")
            if advice := nesting.local_holder((hold.loop, backend.origin, key)):
                raise LockBusyError(busy.name, wait, advice, busy.holder) from None
            raise
        if isinstance(entry, FrameType):
            hold.outer, self._statements[entry] = self._statements.get(entry), hold
        else:
            if entry:
                self._by_hand[hold] = entry
            if not hold.stream:  # No statement is sure to end it.
                hold.drop_with_owner()
        return Lease(hold)

    # These three are for aiolock's own use: the sync locks are made of them.

    def new_hold(self, owner: Owner, *, in_block: bool) -> Hold:
        return Hold(self, self._backend, self._claim, owner, in_block, None)

    def fill(self, hold: Hold, wait: float | None) -> Coroutine[Any, Any, Lease]:
        return self._enter(None, wait, hold=hold)

    async def release_for(self, owner: Owner | None) -> None:
        name = self._addresses[0][0]
        for _, key, _ in self._addresses if owner else ():  # An any-lock holds only one of them.
            assert owner
            owners = owners_at((owner.get_loop(), self._backend.origin, key))
            for hold in reversed([*owners.get(None, ()), *owners.get(owner, ())]):
                if hold.lock is self and hold.owner is owner:
                    return await Lease(hold).release()
        kind = kind_of(owner)
        raise RuntimeError(
            f"this {kind} has not acquired {name!r} through this lock object;"
            f" to release from another {kind}, call release() on the lease"
        )

    def _take(
        self, hold: Hold, wait: float | None, deadline: float
    ) -> Awaitable[Sequence[LiveTicket]]:
        """A valid ticket for each name."""
        if len(self._addresses) > 1:
            return self._take_or_share(hold, wait, deadline)
        backend, address = self._backend, self._addresses[0]
        place = (hold.loop, backend.origin, address[1])
        if place in holds_at:
            return self._take_or_share_one(place, hold, wait, deadline)
        return take(backend, address, self._claim, deadline)

    async def _take_or_share_one(
        self, place: Place, hold: Hold, wait: float | None, deadline: float
    ) -> Sequence[LiveTicket]:
        if shared := await nesting.ticket_to_share(place, hold, waits=wait != 0):
            return [shared]
        return await take(self._backend, self._addresses[0], self._claim, deadline)

    async def _take_or_share(
        self, hold: Hold, wait: float | None, deadline: float
    ) -> Sequence[LiveTicket]:
        backend, loop = self._backend, hold.loop
        while True:
            shared = {}
            for _, key, _ in self._addresses:
                place = (loop, backend.origin, key)
                if place in holds_at and (
                    ticket := await nesting.ticket_to_share(place, hold, waits=wait != 0)
                ):
                    shared[key] = ticket
            missing = [address for address in self._addresses if address[1] not in shared]
            taken = await take_all(backend, missing, self._claim, deadline) if missing else []
            now = clock.now()
            ended = [ticket for ticket in shared.values() if now >= ticket.valid_until]
            if not ended:
                return sorted([*shared.values(), *taken], key=_key) if shared else taken
            # An enclosing hold ended during the wait for the other names.
            await withdraw(taken)
            if now >= deadline:
                raise LockBusyError(ended[0].name, wait)

    async def _try(self, owner: Task | None, wait: float | None) -> Lease | None:
        try:
            return await self._enter(owner, wait)
        except LockBusyError:
            return None


def _key(ticket: LiveTicket) -> bytes:
    return ticket.key


def _caller() -> Task | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # asyncio.run(lock.acquire())
        return None
