"""Backoff polling: once per name and process, however many wait."""

from collections import OrderedDict
from time import monotonic
from typing import TYPE_CHECKING

from ._link import Waiting

if TYPE_CHECKING:
    from ._ticket import Ticket

_POLLS_PER_SECOND = 500  # for all names together, while pushes make polling a safety net


class Line:
    """This process's waiters on one name, in Redis's order. Only the first one polls."""

    __slots__ = ("_attempt", "_blocker", "_waiters", "slot")

    def __init__(self) -> None:
        self._waiters: OrderedDict[Ticket, None] = OrderedDict()
        self._attempt = 0
        self._blocker = 0
        self.slot = 0

    @property
    def first(self) -> "Ticket":
        return next(iter(self._waiters))

    def heard(self, ticket: "Ticket", reply: Waiting) -> None:
        """Redis says that `ticket` still waits."""
        self._waiters[ticket] = None
        if ticket.place not in (0, reply.place):  # it had to queue again, so the next may have to
            self._waiters.move_to_end(ticket)
            self.poll()
        pushes = ticket.session.link.listen(ticket.key)
        if reply.blocker != self._blocker and not pushes:
            self._attempt = 0  # the queue moves, so our turn may be near
        self._blocker = reply.blocker
        self._pause(ticket, pushes=pushes, at_most=reply.retry)

    def leave(self, ticket: "Ticket", *, granted_by_poll: bool) -> None:
        del self._waiters[ticket]
        if not self._waiters:
            ticket.session.watchdog.forget(self)
            del ticket.session.lines[ticket.key]
        elif granted_by_poll:
            self._attempt = 0
            self._pause(ticket, pushes=False)
            if ticket.claim.weight < ticket.claim.limit:  # others may have been let in with it
                self.poll(2)

    def nudge(self) -> None:
        """A ticket of this process has left, so it may be the turn of the next."""
        if not self.first.session.link.listen(self.first.key):  # no push will say so
            self.poll()

    def poll(self, count: int = 1) -> None:
        """Ask about the first `count` waiters that are not asking already."""
        for ticket in self._waiters:
            if not ticket.asking:
                ticket.ask()
                count -= 1
                if not count:
                    return

    def tick(self, now: float) -> None:
        first = self.first
        if not first.asking:
            first.ask()
        self._attempt += 1
        self._pause(first, pushes=first.session.link.listen(first.key))

    def _pause(self, ticket: "Ticket", *, pushes: bool, at_most: float = 60) -> None:
        session = ticket.session
        delay = ticket.backoff.delay(self._attempt)
        at = monotonic() + delay
        if pushes and (crowded := len(session.lines) / _POLLS_PER_SECOND) > delay:
            at = (monotonic() + crowded) // 0.05 * 0.05 + 0.05  # on a grid, to share batches
        session.watchdog.wake(self, min(at, monotonic() + at_most))
