"""All that one client has going on one event loop. It starts on demand and ends by itself."""

import asyncio
import contextlib
import contextvars
import itertools
import os
import secrets
import socket
from collections.abc import AsyncGenerator, Callable, Coroutine, Hashable
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio

from . import _telemetry
from ._errors import LossReason
from ._link import BEAT, Host, Link, T
from ._options import encode
from ._telemetry import log
from ._watchdog import Watchdog

if TYPE_CHECKING:
    from ._line import Line
    from ._ticket import Ticket

LINGER = 5.0  # seconds that an idle session keeps its connections
_MAX_IDLE = 8  # sessions per loop, so that short-lived clients cannot pile up sockets
_FAREWELL = 1.0  # seconds to deliver the last releases when the loop shuts down


class Session:
    def __init__(self, identity: Hashable, connect: Callable[[Host], Link]) -> None:
        self.loop = asyncio.get_running_loop()
        self._identity = identity
        secret = secrets.token_urlsafe(12).encode()
        self.topic = b"aiolock:" + secret
        self.new_id = map((secret + b".%x").__mod__, itertools.count()).__next__
        self.process = b"%d %b" % (os.getpid(), encode(socket.gethostname()).replace(b" ", b"-"))
        self.tickets: dict[bytes, Ticket] = {}
        self.lines: dict[bytes, Line] = {}
        self.calls = 0  # requests in flight that belong to no ticket
        self.closed = False
        self.used = True
        self._tasks: set[asyncio.Task[Any]] = set()
        self._rechecking: asyncio.Task[None] | None = None
        self._last_beat = self._last_use = monotonic()
        self._stall = (0.0, 0.0)  # when the loop was last blocked, and for how long
        self._last_warning = 0.0
        self.watchdog = Watchdog(self)
        self.link = connect(self)
        self._timer = self.loop.call_later(BEAT, self._beat, context=contextvars.Context())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # An empty context, or the request that came first would own our log lines and spans.
        # Not by the loop's task factory, which may run it before its caller is ready.
        task = asyncio.Task(work, loop=self.loop, name="aiolock", context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def pushed(self, message: bytes) -> None:
        ticket_id, _, place = message.partition(b" ")
        if ticket := self.tickets.get(ticket_id):
            if place:
                ticket.pushed(int(place))
            else:
                ticket.ask()

    def recheck(self) -> None:
        if self._rechecking:
            self._rechecking.cancel()
        if self.tickets and not self.closed:
            self._rechecking = self.spawn(self._ask_all())

    async def _ask_all(self) -> None:
        for count, ticket in enumerate(list(self.tickets.values()), 1):
            ticket.ask()
            if count % 128 == 0:
                await asyncio.sleep(0)

    def warn_late(self, ticket: "Ticket", late: float) -> None:
        if monotonic() > self._last_warning + 1:  # one line, not one for each of 10,000 locks
            self._last_warning = monotonic()
            cause = self._blame(ticket, late)
            log.warning("lock %r was renewed %.2f s late: %s", ticket.name, late, cause)

    def report_loss(self, ticket: "Ticket", late: float) -> None:
        if _telemetry.observer and ticket.loss:
            _telemetry.observer.lost(ticket.claim.label, ticket.loss)
        cause = f": {self._blame(ticket, late)}" if ticket.loss is LossReason.EXPIRED else ""
        log.warning("lock %r was lost (%s)%s", ticket.name, ticket.loss, cause)

    def _blame(self, ticket: "Ticket", late: float) -> str:
        if not ticket.claim.renew:
            return "renew is off"
        now, (ended, length) = monotonic(), self._stall
        blocked = max(now - self._last_beat - BEAT, length if ended > now - late else 0)
        if blocked > 0 and blocked + BEAT > late / 2:
            return f"the event loop was blocked for {blocked:.2f} s or more"
        detail = self.link.trouble(ticket.key) or ticket.error
        return "Redis was slow or unreachable" + (f" ({detail})" if detail else "")

    @property
    def idle(self) -> bool:
        return not self.tickets and not self.calls

    def _beat(self) -> None:
        now = monotonic()
        if now - self._last_beat > 1.5 * BEAT:
            self._stall = (now, now - self._last_beat - BEAT)
        self._last_beat = now
        if self.used or not self.idle:
            self.used, self._last_use = False, now
        if now > self._last_use + LINGER:
            return self.close()
        self._timer = self.loop.call_later(BEAT, self._beat)
        self.link.beat()

    def close(self) -> None:
        self.closed = True
        del _sessions[self.loop][self._identity]
        self._timer.cancel()
        self.watchdog.stop()
        self.link.close()
        for task in self._tasks:
            task.cancel()

    async def shut_down(self) -> None:
        leaving = [ticket for ticket in self.tickets.values() if ticket.leaving]
        with anyio.move_on_after(_FAREWELL):
            while leaving := [t for t in leaving if t.leaving and not self.link.trouble(t.key)]:
                await asyncio.sleep(0.005)
        if not self.closed:
            self.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)


_sessions: dict[asyncio.AbstractEventLoop, dict[Hashable, Session]] = {}
_farewells: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
_inherited: list[object] = []


def session_for(identity: Hashable, connect: Callable[[Host], Link]) -> Session:
    """The running loop's session for a store."""
    loop = asyncio.get_running_loop()
    try:
        session = _sessions[loop][identity]
    except KeyError:
        if loop not in _sessions:
            _watch(loop)
        for idle in [other for other in _sessions[loop].values() if other.idle][: 1 - _MAX_IDLE]:
            idle.close()
        session = _sessions[loop][identity] = Session(identity, connect)
    session.used = True
    return session


def sessions_of(identity: Hashable) -> list[Session]:
    """A store's sessions on every loop."""
    return [found for group in list(_sessions.values()) if (found := group.get(identity))]


def _watch(loop: asyncio.AbstractEventLoop) -> None:
    """Asyncio's only shutdown hook: it closes async generators, after the last task has ended."""

    async def farewell() -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if not loop.is_closed():
                await asyncio.sleep(0)  # other generators may be leaving their locks
                while sessions := _sessions.get(loop):
                    await asyncio.gather(*[session.shut_down() for session in sessions.values()])
                await asyncio.sleep(0)  # sockets close on the next turn
            _sessions.pop(loop, None)
            _farewells.pop(loop, None)

    for closed in [other for other in list(_sessions) if other.is_closed()]:
        _sessions.pop(closed, None)
        _farewells.pop(closed, None)
    _sessions[loop] = {}
    _farewells[loop] = farewell()
    with contextlib.suppress(StopIteration):
        _farewells[loop].asend(None).send(None)


def _disown_after_fork() -> None:
    """The parent's locks are not the child's to use, renew or free."""
    for group in _sessions.values():
        for session in group.values():
            session.closed = True
            session._timer.cancel()
            session.watchdog.stop()
            for ticket in session.tickets.values():
                ticket.disown()
    # Collecting these would unregister their sockets from the selector that we share.
    _inherited.append((_sessions.copy(), _farewells.copy()))
    _sessions.clear()
    _farewells.clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_disown_after_fork)
