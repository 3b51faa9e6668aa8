"""The one record of an entry: its tickets, who owns them, and the block that they cover."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Hashable, Sequence
from types import FrameType

import anyio

from .._engine.acquire import release
from .._engine.backend import Backend
from .._engine.live_ticket import LiveTicket
from .._model import clock
from .._model.errors import LockLostError, LossReason
from .._model.options import Claim
from . import frames
from .guard import Guard, StreamGuard
from .owners import Owner, ThreadOwner

# A name as one event loop sees it: the loop, the backend's origin and the key.
Place = tuple[asyncio.AbstractEventLoop, Hashable, bytes]

# Holds by the task or thread that owns them. Those in streams, which none owns, are under None.
Owners = dict[Owner | None, dict["Hold", LiveTicket]]

# The holds on each name. Most names have one, of that name alone and with an owner, and it stands
# here by itself. This also keeps a hold referenced, and so renewed, while its owner runs.
holds_at: dict[Place, "Owners | Hold"] = {}

# The holds that no `async with` statement is sure to end, to be dropped when their owner ends.
_loose: dict[Owner, set["Hold"]] = {}


class Hold:
    """Begins when a lock is called, has tickets once it is granted, and ends with `let_go`."""

    __slots__ = (
        "__weakref__", "_alone_at", "_cancelling", "_guard", "_places", "backend", "claim", "ended",
        "in_block", "lock", "loop", "outer", "owner", "released", "report", "roams", "stream",
        "tickets",
    )  # fmt: skip

    def __init__(
        self,
        lock: object,
        backend: Backend,
        claim: Claim,
        owner: Owner,
        in_block: bool,
        stream: FrameType | None,
    ) -> None:
        self.lock = lock
        self.backend = backend
        self.claim = claim
        self.owner = owner
        self.loop = owner.get_loop()
        self.in_block = in_block
        self.stream = stream
        self.tickets: Sequence[LiveTicket] = ()
        self.outer: Hold | None = None  # The block around it, of the same lock and frame.
        self.released = False
        self.roams = False  # Its block may leave its thread, and go on in another.
        self.ended: asyncio.Event | None = None
        self.report: Callable[[LossReason | None], None] | None = None
        self._cancelling = owner.cancelling()
        self._guard: Guard | None = None
        self._alone_at: Place | None = None  # Where it was put in `holds_at` by itself.
        self._places: list[tuple[Place, Owner | None]] = []

    def begin(self, tickets: Sequence[LiveTicket]) -> None:
        self.tickets = tickets
        reference = weakref.ref(self)  # weak, so that a ticket can tell when it is abandoned
        for ticket in tickets:
            ticket.add_lease(reference)
        place = (self.loop, self.backend.origin, tickets[0].key)
        if len(tickets) == 1 and not self.stream and holds_at.setdefault(place, self) is self:
            self._alone_at = place
        else:
            self._list()

    def enter_block(self, owner: Owner, stream: FrameType | None) -> None:
        """Have a hold that was acquired without a block cover one, which `owner` runs."""
        self.unlist()
        _loose.get(self.owner, set()).discard(self)
        self.owner, self.stream, self.in_block = owner, stream, True
        self.loop, self._cancelling = owner.get_loop(), owner.cancelling()
        self._list()
        if not stream:
            self.drop_with_owner()

    def drop_with_owner(self) -> None:
        """Once the owner has ended, renew only while something else refers to this hold."""
        if self.owner not in _loose:
            _loose[self.owner] = set()
            self.owner.add_done_callback(_drop_loose)
        _loose[self.owner].add(self)

    def loss(self) -> LockLostError | None:
        now = clock.now()
        for ticket in self.tickets:
            if now >= ticket.valid_until:
                return ticket.loss_error()
        first = self.tickets[0]
        return (
            LockLostError(first.name, LossReason.RELEASED, first.fence) if self.released else None
        )

    def on_loss(self, ticket: LiveTicket) -> None:
        if self.ended:
            self.ended.set()
        if isinstance(self.owner, ThreadOwner):  # A thread cannot be cancelled.
            return
        if self.in_block and self.claim.cancel_on_loss and not self._guard:
            if self.stream:
                self._guard = StreamGuard(self.owner, ticket.clean_up_time, self.stream)
            else:
                self._guard = Guard(self.owner, ticket.clean_up_time)

    def let_go(self) -> list[LiveTicket]:
        """End the hold here. Returns the tickets that no other hold shares."""
        unshared, loss = [], None
        if not self.released:
            reference = weakref.ref(self)
            for ticket in self.tickets:
                if ticket.remove_lease(reference, self.backend):
                    unshared.append(ticket)
                loss = loss or ticket.loss
            self.released = True
            self.unlist()
            if self.owner in _loose:
                _loose[self.owner].discard(self)
            if self.ended:
                self.ended.set()
        if self.report:
            self.report(loss)
        return unshared

    def _list(self) -> None:
        owner = None if self.stream else self.owner
        for ticket in self.tickets:
            place = (self.loop, self.backend.origin, ticket.key)
            owners = holds_at[place] = owners_at(place)
            owners.setdefault(owner, {})[self] = ticket
            self._places.append((place, owner))

    def unlist(self) -> None:
        if place := self._alone_at:
            self._alone_at = None
            if holds_at[place] is self:
                del holds_at[place]
            else:  # Others have joined it.
                self._places.append((place, self.owner))
        while self._places:
            place, owner = self._places.pop()
            owners = owners_at(place)
            if len(owners[owner]) > 1:
                del owners[owner][self]
            elif len(owners) > 1:
                del owners[owner]
            else:
                del holds_at[place]

    def leave_at_once(self) -> Awaitable[object] | None:
        """What `leave_block` comes to when a statement's block has gone well, with no coroutine.

        Returns None, having done nothing, if there is more to do: someone to tell, or several
        names. A valid hold has no guard to stop, and a statement's hold is never loose.
        """
        if self.released or self.ended or self.report or len(self.tickets) > 1:
            return None
        if confirmation := self.tickets[0].release_at_once():
            self.stream, self.in_block, self.released = None, False, True
            self.unlist()
        return confirmation

    async def leave_block(self, error: BaseException | None) -> None:
        """Release at the end of a block that ended with `error`, and raise a loss if that wins."""
        stream, self.stream, self.in_block = self.stream, None, False
        tickets = self.let_go()
        cancelled = self._guard.stop() if self._guard else ()
        if error is None or not isinstance(error, asyncio.CancelledError | GeneratorExit):
            await release(tickets, patient=True)
        elif isinstance(error, asyncio.CancelledError):
            if asyncio.current_task() in cancelled and not self._cancelled_from_outside():
                error = None
            with anyio.CancelScope(shield=True):  # an anyio scope would cancel this await too
                await release(tickets, patient=False)
        else:  # A coroutine that is being collected cannot await.
            for ticket in tickets:
                ticket.release()
            # A consumer that closes its stream hears of a loss. The collector would only log it.
            has_closer = stream and any(frames.callers(stream.f_back))
            if has_closer and not self._cancelled_from_outside():
                error = None
        if error is None:
            for ticket in self.tickets:
                if ticket.loss:
                    raise ticket.loss_error()

    def _cancelled_from_outside(self) -> bool:
        task = asyncio.current_task()
        return not task or task.cancelling() > (self._cancelling if task is self.owner else 0)


def owners_at(place: Place) -> Owners:
    listed = holds_at.get(place, {})
    return {listed.owner: {listed: listed.tickets[0]}} if isinstance(listed, Hold) else listed


def _drop_loose(owner: Owner) -> None:
    for hold in _loose.pop(owner):
        hold.unlist()
