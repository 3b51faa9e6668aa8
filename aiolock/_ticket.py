"""One claim on one name, from its first request to the answer to its last.

A ticket is driven by replies and alarms, never by its owner's task, so no cancellation can cut an
acquire or a release in half.
"""

import asyncio
import math
from collections.abc import Callable
from enum import Enum
from time import monotonic
from typing import Protocol

from ._backoff import Backoff
from ._errors import LossReason
from ._line import Line
from ._link import BURYING, CHECK, HAUNT, PASS, RELEASE, RENEW, REST, Busy, Lost, Reply, Waiting
from ._names import Address
from ._options import WHOLE, Claim
from ._session import Session
from ._telemetry import log

State = Enum("State", "WAITING HELD LOST LEAVING GONE")
WAITING, HELD, LOST, LEAVING, GONE = State

_OVERTIME = 2.0  # past a deadline, for a reply that is only queued behind others
_RETRY = 0.05
_CLEAN_UP = 1.0  # for a block whose lease was cut short
_BRIEF = 0.05  # after a longer hold a round trip costs little, and shows that the key is intact


class Holder(Protocol):
    def _on_loss(self, ticket: "Ticket") -> None: ...


class Ticket:
    __slots__ = (
        "_again", "_confirmed", "_due", "_early_deadline", "_ends", "_follower", "_in_doubt",
        "_resent", "_verb", "ahead", "asking", "backoff", "born", "busy", "changed", "claim",
        "deadline", "error", "fence", "granted", "holders", "id", "key", "loss", "name", "place",
        "queue", "session", "slot", "state", "terms", "valid_until",
    )  # fmt: skip

    def __init__(
        self,
        session: Session,
        address: Address,
        claim: Claim,
        backoff: Backoff,
        verb: bytes,
        deadline: float,
        answer_by: float,
    ) -> None:
        """Ask for the name. `changed` resolves on a grant, a refusal or the deadline."""
        self.name, self.key, self.queue = address
        self.id = session.new_id()
        self.terms = claim.terms % session.process
        self.born = monotonic()
        session.link.submit(self, verb)  # first, so that the rest is done while Redis works
        self.session = session
        self.claim = claim
        self.backoff = backoff
        self.state = WAITING
        self.granted = 0.0  # when, if it was
        self.changed: asyncio.Future[None] = session.loop.create_future()
        self.deadline = answer_by  # when to stop waiting for `changed`
        self._early_deadline = deadline  # which it becomes once Redis has queued the ticket
        self.place = self.ahead = self.fence = self.slot = 0
        self.valid_until = self._confirmed = 0.0
        self._due = self._ends = math.inf  # the next renewal; max_hold, or when to give up
        self.loss: LossReason | None = None
        self.error: Exception | None = None
        self.busy: Busy | None = None
        self.holders: list[Callable[[], Holder | None]] = []  # weak references to its leases
        self._follower: Ticket | None = None
        self._verb = verb
        self._in_doubt = False  # an acquire went unanswered, so it may have run or may yet
        self._resent = False  # a release went unanswered
        self._again = False  # something happened that the request in flight cannot know of
        self.asking = True
        session.tickets[self.id] = self
        session.watchdog.wake(self, min(answer_by, self.born + min(claim.ttl / 4, 1)))

    # What the owner does

    def limit(self, max_hold: float) -> None:
        self._ends = monotonic() + max_hold
        self.valid_until = min(self.valid_until, self._ends)
        self.session.watchdog.wake(self, self._ends)

    def leave(self, *, patience: float = 0, withdraw: bool = False) -> None:
        """Give up the hold or the place. `changed` resolves when that is done, or is overdue."""
        state, now = self.state, monotonic()
        if state is LEAVING or state is GONE:
            return
        if state is WAITING:
            self._leave_line()
        sound = now < self.valid_until and not (withdraw or self._in_doubt)
        self.state = LEAVING
        self.valid_until = 0
        self._verb = REST if self.claim.min_hold and not withdraw else RELEASE
        line = self.session.lines.get(self.key)
        if line and sound and now < self.granted + _BRIEF:
            self._pass_to(line.first)
        self.session.link.submit(self, self._leaving_verb())
        self._ends = now + self.claim.ttl + (HAUNT if state is WAITING or self._in_doubt else 0)
        self._due = math.inf
        self.deadline = now + patience
        self.changed = self.session.loop.create_future()
        self.session.watchdog.wake(self, self.deadline if patience else now + _RETRY)
        if line and not self._follower:
            line.nudge()

    def _pass_to(self, waiter: "Ticket") -> None:
        """Let in a waiter of this process that is directly behind, with no round trip.

        Until our release arrives and admits it, our own hold stands for it. So the two must be
        alike, and its lease begins as no longer than ours.
        """
        ours, theirs = self.claim, waiter.claim
        alike = ours.weight == theirs.weight == WHOLE and ours.ttl == theirs.ttl
        if waiter.ahead != self.fence or not alike or ours.min_hold:
            return
        confirmed = min(waiter._confirmed, self._confirmed)
        if not self.session.link.trouble(self.key) and waiter._enter_unasked(confirmed):
            self._follower, self._verb = waiter, PASS

    def finish(self) -> None:
        """Forget the ticket here, whatever Redis has."""
        if self.state is WAITING:
            self._leave_line()
        self.state = GONE
        self.valid_until = 0
        self._follower = None
        self.session.watchdog.forget(self)
        self.session.tickets.pop(self.id, None)
        self._notify()

    def disown(self) -> None:
        """Like `finish`, but touches no event loop."""
        self.state = GONE
        self.valid_until = 0

    def move_to(self, session: Session) -> None:
        """Continue on another loop, only to leave."""
        self.session.watchdog.forget(self)
        self.session = session
        self._in_doubt = True
        session.tickets[self.id] = self

    @property
    def address(self) -> Address:
        return self.name, self.key, self.queue

    @property
    def leaving(self) -> bool:
        return self.state is LEAVING

    def lapse(self) -> LossReason:
        """Why `valid_until` has passed."""
        if self.loss or self.state is not HELD:
            return self.loss or LossReason.RELEASED
        return LossReason.MAX_HOLD if self.valid_until == self._ends else LossReason.EXPIRED

    def grace(self) -> float:
        """How long a block that lost this ticket may take to clean up."""
        grace = max(self.claim.margin, _CLEAN_UP)
        until_free = self._until_free() - 0.005
        if self.loss is LossReason.REMOVED or until_free <= 0:
            return grace  # exclusion is gone already, and cutting a rollback short won't restore it
        return min(grace, until_free)

    # What Redis says

    def ask(self) -> None:
        """Poll, renew or check, whichever fits. One such request is in flight at most."""
        if self.asking:
            self._again = True
        elif self.state is WAITING or self.state is HELD:
            self.asking = True
            self.session.link.submit(self, self._asking_verb())

    def answer(self, verb: bytes, reply: Reply, sent: float) -> None:
        if verb in BURYING:
            return self._left(reply)
        self.asking = False
        if self.state is WAITING:
            self._answered_waiting(reply, sent)
        elif self.state is HELD:
            self.answered_holding(reply, sent, renewed=verb is not CHECK)
        if self._again:
            self._again = False
            self.ask()

    def again(self, verb: bytes, *, in_doubt: bool) -> bytes | None:
        if verb in BURYING:
            self._resent |= in_doubt
            return self._leaving_verb() if self.state is LEAVING else None
        self._in_doubt |= in_doubt and verb not in (RENEW, CHECK)
        if self.state is WAITING or self.state is HELD:
            return self._asking_verb()
        if self.state is LEAVING and not (self._in_doubt or self._confirmed):
            self.finish()  # Redis never saw it, so there is nothing to withdraw
        return None

    def pushed(self, place: int) -> None:
        """A grant was published for the ticket's stay at `place`."""
        if self.state is WAITING and not (
            place == self.place and self._enter_unasked(self._confirmed)
        ):
            self.ask()

    def answered_holding(self, reply: Reply, sent: float, *, renewed: bool) -> None:
        now = monotonic()
        if now >= self.valid_until:  # a lease that has lapsed never comes back
            self.lose(self.lapse())
        elif isinstance(reply, Exception):
            self.error = reply
            self._set_alarm(now + _RETRY)
        elif isinstance(reply, Lost):
            self.lose(reply.reason)
        elif isinstance(reply, Waiting) and reply.place == self.place:
            self._set_alarm(now + _RETRY)  # the request overtook the grant
        elif reply not in (0, self.fence):
            self.lose(LossReason.REMOVED)
        elif renewed and sent > self._confirmed:
            if now - self._due > self.claim.ttl / 6:
                self.session.warn_late(self, now - self._due)
            self._confirm(sent)

    def lose(self, reason: LossReason) -> None:
        if self.state is not HELD:
            return
        self.loss = reason
        self.state = LOST
        self.valid_until = 0
        if self.holders:
            self.session.report_loss(self, monotonic() - self._due)
        self._ends = monotonic() + self.claim.ttl
        self._set_alarm(monotonic() + self.grace() if reason is LossReason.MAX_HOLD else self._ends)
        for holder in self.holders:
            if lease := holder():
                lease._on_loss(self)

    def _answered_waiting(self, reply: Reply, sent: float) -> None:
        if isinstance(reply, int):
            self._enter(reply, sent, by_poll=True)
        elif isinstance(reply, Waiting):
            if self.key not in self.session.lines:
                self.session.lines[self.key] = Line()
            self.asking = True  # so that the line polls someone else
            self.session.lines[self.key].heard(self, reply)
            self.asking = False
            if reply.place != self.place:
                self.place, self.ahead = reply.place, reply.ahead
            self.deadline = self._early_deadline
            self._confirm(sent)
        else:
            self.error = reply if isinstance(reply, Exception) else None
            self.busy = reply if isinstance(reply, Busy) else None
            self.loss = reply.reason if isinstance(reply, Lost) else None
            if self._in_doubt or self._confirmed or self.loss:
                self._notify()
                self.leave(withdraw=True)
            else:
                self.finish()

    def _enter_unasked(self, confirmed: float) -> bool:
        """Enter on a lease that runs from `confirmed`, unless it takes a write of our own."""
        claim = self.claim
        fresh = monotonic() < confirmed + claim.ttl / 3
        if fresh and claim.renew and not claim.min_hold and not self.session.link.replicated:
            self._enter(self.place, confirmed, by_poll=False)
        return self.state is HELD

    def _enter(self, fence: int, sent: float, *, by_poll: bool) -> None:
        if self.place:
            self.session.lines[self.key].leave(self, granted_by_poll=by_poll)
        self.state = HELD
        self.granted = monotonic()
        self.fence = fence
        self._confirm(sent)
        self._notify()

    def _confirm(self, sent: float) -> None:
        """Redis keeps the ticket until at least `sent` + ttl."""
        ttl = self.claim.ttl
        self._confirmed = sent
        due = sent + ttl / 3
        self._due = due - due % (ttl / 30)  # on a grid, so that renewals share batches
        if self.state is WAITING:
            self.session.watchdog.wake(self, min(self._due, self.deadline))
        else:
            self.valid_until = min(sent + ttl - self.claim.margin, self._ends)
            self.session.watchdog.wake(self, self._due)
            if not self.claim.renew:
                self._due = math.inf

    def _left(self, reply: Reply) -> None:
        if self.state is not LEAVING:
            return
        if self._follower and not isinstance(reply, int):
            self._follower.ask()  # it entered on the strength of this hold
            if line := self.session.lines.get(self.key):
                line.first.ahead = 0  # it may have passed the name on already: the run ends here
        if isinstance(reply, Exception):
            self.error = self.error or reply
            self._resent = True
            if self._in_doubt or self._confirmed:
                return self._set_alarm(monotonic() + 5 * _RETRY)
        elif isinstance(reply, Lost) and self.granted:
            # An earlier copy of the release, or expiry since the exit, would be an innocent cause.
            innocent = self._resent or self._until_free() <= 0
            if not (innocent or self.loss):
                self.loss = reply.reason
                self.session.report_loss(self, 0)
        self.finish()

    # What time does

    def tick(self, now: float) -> None:
        if self.state is HELD:
            self._tick_holding(now)
        elif self.state is LOST:
            self._tick_lost(now)
        elif now >= self._ends:
            self.finish()
        else:
            self._tick_in_transit(now)

    def _tick_holding(self, now: float) -> None:
        if now >= self.valid_until:
            return self.lose(self.lapse())
        if self.holders and not any(holder() for holder in self.holders):
            log.warning("lock %r was never released and its owner has ended; it expires", self.name)
            return self.finish()
        self.session.link.listen(self.key)  # a lasting hold should hear of a revocation at once
        if now >= self._due and not self.asking:
            self.ask()
        self.session.watchdog.wake(self, min(self._next_look(now), self.valid_until))

    def _tick_lost(self, now: float) -> None:
        if now < self._due:
            self.session.watchdog.wake(self, self._due)
        elif self.loss is LossReason.MAX_HOLD:
            self.leave()
        else:
            self.finish()

    def _tick_in_transit(self, now: float) -> None:
        """Waiting or leaving: someone may be waiting for `changed`."""
        if now >= self._due:
            if self.state is LEAVING:
                self._due = math.inf
                self.session.link.submit(self, self._leaving_verb())
            elif not self.asking:
                self.ask()
        at = min(self._next_look(now), self._ends)
        if now < self.deadline:
            at = min(at, self.deadline)
        elif (
            (self.state is WAITING and self.place)
            or now >= self.deadline + _OVERTIME
            or self.error
            or self.session.link.trouble(self.key)
        ):
            self._notify()
        else:
            at = now + _RETRY
        self.session.watchdog.wake(self, at)

    def _until_free(self) -> float:
        """Seconds for which Redis is sure to keep the ticket."""
        return self._confirmed + self.claim.ttl * 0.999 - monotonic()

    def _next_look(self, now: float) -> float:
        return min(self._due if self._due > now else now + self.claim.ttl / 4, now + 60)

    def _set_alarm(self, at: float) -> None:
        self._due = at
        self.session.watchdog.wake(self, at)

    def _asking_verb(self) -> bytes:
        if self.state is WAITING:
            return self._verb
        return RENEW if self.claim.renew else CHECK

    def _leaving_verb(self) -> bytes:
        return BURYING[self._verb] if self._in_doubt else self._verb

    def _leave_line(self) -> None:
        if self.place:
            self.session.lines[self.key].leave(self, granted_by_poll=False)

    def _notify(self) -> None:
        if not self.changed.done():
            self.changed.set_result(None)
