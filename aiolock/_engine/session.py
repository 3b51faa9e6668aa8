"""All that one store has going on one event loop."""

import asyncio
import contextvars
import itertools
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from .._model import clock, timing
from .._model.backoff import Backoff
from .._model.options import encode
from .._redis.link import Link, LinkOwner, Pause
from .origin import Origin
from .patrol import Checkable, Patrol
from .polling import Poller
from .reporter import Reporter
from .watchdog import Watchdog

T = TypeVar("T")


class SessionTicket(Checkable, Protocol):
    """What a session needs of a `LiveTicket`."""

    young: bool

    @property
    def valid_until(self) -> float: ...

    @property
    def releasing(self) -> bool: ...

    def come_of_age(self) -> None: ...

    def pushed(self, place: int) -> None: ...

    def disown(self) -> None: ...


class Session:
    """It starts on demand, and dozes while idle, and ends once its client has been dropped."""

    def __init__(
        self, connect: Callable[[LinkOwner], Link], origin: Origin, on_close: Callable[[], object]
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.loop_clock = clock.LoopClock()
        secret = secrets.token_urlsafe(12).encode()
        self.topic = b"aiolock:" + secret
        self.new_id = map((secret + b".%x").__mod__, itertools.count()).__next__
        self.process = b"%d %b" % (os.getpid(), encode(socket.gethostname()).replace(b" ", b"-"))
        self.tickets: dict[bytes, SessionTicket] = {}
        self.pollers: dict[bytes, Poller] = {}
        self.calls = 0  # Requests in flight that belong to no ticket.
        self.used = True  # Since the last beat.
        self.dozing = False
        self.paused_until = 0.0
        self.origin = origin
        self.stopped = False  # By `close` or `disown`. A loop can also be closed under it.
        self._on_close = on_close
        self._tasks: set[asyncio.Task[Any]] = set()
        self._name_grace: dict[bytes, float] = {}
        self._last_use = clock.now()
        self.watchdog = Watchdog(self)
        self.link = connect(self)
        self.patrol = Patrol(self, self.link, self.tickets)
        self.reporter = Reporter(self.loop_clock, self.link)
        self._timer = self._beat_after(timing.BEAT)

    def is_closed(self) -> bool:
        return self.stopped or self.loop.is_closed()

    @property
    def idle(self) -> bool:
        return not self.tickets and not self.calls

    @property
    def holding(self) -> bool:
        return bool(self.patrol.holders)

    def wake(self) -> None:
        """Stop dozing. The link's ping goes ahead of the first request, and brings its news."""
        self.dozing = False
        self._timer.cancel()
        self._timer = self._beat_after(timing.BEAT)
        self.loop_clock.rest(0)
        self.link.beat()

    def poller_for(self, key: bytes, backoff: Backoff) -> Poller:
        return self.pollers.get(key) or Poller(key, backoff, self.pollers, self.link, self.watchdog)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # The context is empty, or the request that came first would own our log lines and spans.
        # The loop's task factory is not used, since it may run the task before its caller is ready.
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
        if not self.stopped:
            self.patrol.recheck()

    def vanished(self, key: bytes, grace: float) -> None:
        """A waiter has found that Redis forgot `key`, and its old holder may not know yet."""
        now = clock.now()
        if now > self.paused_until:
            self._name_grace.clear()
        self._name_grace[key] = now + grace
        self.paused_until = max(self.paused_until, now + grace)
        self.patrol.loss_found()

    def pause(self, key: bytes) -> Pause:
        """When `key` may be entered. No name has to wait beyond `paused_until`."""
        grace_ends, caution_ends = self.link.pause(key)
        return Pause(max(grace_ends, self._name_grace.get(key, 0)), caution_ends)

    def close(self) -> None:
        self.stopped = True
        self._on_close()
        self._timer.cancel()
        self.watchdog.stop()
        self.link.close()
        for task in self._tasks:
            task.cancel()

    async def shut_down(self) -> None:
        """Deliver the last releases, and close."""
        leaving = list(self.tickets.values())
        with suppress(TimeoutError):
            async with asyncio.timeout(timing.FAREWELL):
                while leaving := [
                    t for t in leaving if t.releasing and not self.link.outage(t.key)
                ]:
                    await asyncio.sleep(timing.FAREWELL_LOOK_EVERY)
        if not self.is_closed():
            self.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def disown(self) -> None:
        """In a forked child: stop without touching the sockets, which the parent still uses."""
        self.stopped = True
        self._timer.cancel()
        self.watchdog.stop()
        for ticket in self.tickets.values():
            ticket.disown()

    def _beat_after(self, pause: float) -> asyncio.TimerHandle:
        return self.loop.call_later(pause, self._beat, context=contextvars.Context())

    def _beat(self) -> None:
        self.loop_clock.beat()
        self.watchdog.catch_up()
        for ticket in list(
            itertools.takewhile(attrgetter("young"), reversed(self.tickets.values()))
        ):
            ticket.come_of_age()
        now = clock.now()
        if self.used or not self.idle:
            self.used, self._last_use = False, now
        self.dozing = now > self._last_use + timing.DOZE_AFTER
        if self.dozing and self.link.settled and self.origin.dropped:
            return self.close()
        if now > self._last_use + timing.LINGER:
            return self.close()
        self._timer = self._beat_after(timing.BEAT)
        self.link.beat()
        if self.dozing and self.link.settled:
            self._timer.cancel()
            self._timer = self._beat_after(timing.DOZE_FOR)
            self.loop_clock.rest(timing.DOZE_FOR)
        else:
            self.patrol.beat()
