"""A ticket at work in a session: gives its state machine the inputs, and carries out its steps.

Replies and alarms drive it, never its owner's task, so no cancellation can cut an acquire or a
release in half.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Protocol

from .._core import outcomes
from .._core.outcomes import RELEASED, Granted, Outcome, Released, RenewedLate, Vanished
from .._core.states import Done, Held, Queued, Releasing
from .._core.ticket import NOTHING, Step, Ticket
from .._model import clock, timing
from .._model.errors import LockLostError, LossReason
from .._model.log import log
from .._model.messages import TRY, WAIT, Reply, Waiting
from .._model.names import Address
from .._model.options import WHOLE, Claim
from .backend import Backend
from .polling import Poller
from .session import Session

LOOP_CLOSED = (
    "the event loop that acquired it has closed, and nothing renews it;"
    " acquire and use a lease inside one asyncio.run()"
)


class Holder(Protocol):
    def on_loss(self, ticket: "LiveTicket") -> None: ...


class LiveTicket:
    __slots__ = (
        "_alarm", "_backend", "_poller", "_raises_loss", "_ticket", "born", "claim", "fence", "id",
        "key", "leases", "loss", "name", "outcome", "queue", "session", "slot", "terms", "young",
    )  # fmt: skip

    def __init__(
        self,
        backend: Backend,
        address: Address,
        claim: Claim,
        verb: bytes,
        deadline: float,
        session: Session | None = None,
    ) -> None:
        """Ask for the name. `outcome` resolves on a grant, a refusal or the deadline."""
        self.session = session = session or backend.session()
        self.name, self.key, self.queue = address
        self.id = session.new_id() + claim.id_suffix
        self.terms = claim.terms % session.process
        self.born = now = clock.now()
        if now >= deadline and verb is WAIT:  # There is no time to queue.
            verb = TRY
        # This comes first, so that the rest is done while Redis works.
        if self.key in session.pollers and verb is WAIT:  # It will queue behind a waiter of ours.
            session.link.submit_unhurried(self, verb)
        else:
            session.link.submit(self, verb)
        self.claim = claim
        self.outcome: asyncio.Future[Outcome] = asyncio.Future(loop=session.loop)
        self.fence = self.slot = 0
        self.loss: LossReason | None = None
        self.leases: list[Callable[[], Holder | None]] = []  # Weak references.
        self._ticket = Ticket(claim, verb, deadline, now)
        self._backend = backend
        self._poller: Poller | None = None
        self._raises_loss = False  # Whether its owner is waiting in `release_at_once`.
        session.tickets[self.id] = self
        # Most tickets are done before the session's next beat, and never meet the watchdog.
        self.young = True
        self._alarm = now + timing.NEXT_BEAT_WITHIN  # When it is looked at next, at the latest.

    @property
    def address(self) -> Address:
        return self.name, self.key, self.queue

    @property
    def valid_until(self) -> float:
        return self._ticket.state.valid_until

    @property
    def asking(self) -> bool:
        return self._ticket.asking

    @property
    def releasing(self) -> bool:
        return type(self._ticket.state) is Releasing

    # For the owner

    def may_enter(self) -> bool:
        """Whether it holds the name, and no pause could apply."""
        return self.session.paused_until <= clock.now() < self._ticket.state.valid_until

    def add_lease(self, lease: Callable[[], Holder | None]) -> None:
        if self.claim.max_hold and not self.leases:
            self._carry_out(self._ticket.begin_max_hold(self.claim.max_hold, clock.now()))
        self.leases.append(lease)

    def remove_lease(self, lease: Callable[[], Holder | None], backend: Backend) -> bool:
        """Returns whether that was the last, so that the ticket should be released."""
        now, ticket = clock.now(), self._ticket
        if self.session.is_closed() and type(ticket.state) is not Done:  # Its own loop has ended.
            self.session.watchdog.forget(self)
            self.session = backend.session()
            self.session.tickets[self.id] = self
            self.young, self._alarm = True, math.inf
            self._carry_out(ticket.move())
        if now >= ticket.state.valid_until and type(ticket.state) is Held:
            self._carry_out(ticket.timer(now, None))  # The loop was too blocked to notice.
        self.leases.remove(lease)
        return not self.leases

    def release(self, patience: float = 0, *, entered: bool = True) -> None:
        """Give up the hold or the place. `outcome` resolves when that is done or overdue."""
        now, ticket = clock.now(), self._ticket
        step = ticket.release(now, patience, entered=entered)
        state = ticket.state
        if type(state) is Releasing and state.outcome and self.outcome.done():
            self.outcome = asyncio.Future(loop=self.session.loop)
        self._carry_out(step)
        if self.session.pollers and step[0] and (poller := self.session.pollers.get(self.key)):
            poller.released(now)

    def release_at_once(self) -> asyncio.Future[Outcome] | None:
        """What `remove_lease` and `release` come to for the only lease of a brief, valid hold.

        The result raises LockLostError if Redis says that the hold had been lost. Returns None,
        having done nothing, if those two have more to do.
        """
        now, ticket, session = clock.now(), self._ticket, self.session
        usual = self.young and len(self.leases) == 1 and now < ticket.state.valid_until
        if not usual or self.key in session.pollers or session.is_closed():
            return None
        verb, _ = ticket.release(now, timing.ANSWER_TO_RELEASE)
        assert verb
        self.leases.clear()
        self.outcome, self._raises_loss = asyncio.Future(loop=session.loop), True
        session.link.submit(self, verb)  # It is young, so the next beat sees to its alarm.
        return self.outcome

    def forget(self) -> None:
        """Stop here, and leave in Redis whatever it has."""
        self._carry_out(self._ticket.forget())

    def disown(self) -> None:
        """Like `forget`, but touches no event loop."""
        self._ticket.forget()

    def extended(self, reply: Reply, kept_until: float) -> None:
        self._carry_out(self._ticket.extended(reply, kept_until, clock.now()))

    def become(self, claim: Claim) -> None:
        self.claim, self.terms = claim, claim.terms % self.session.process
        self._ticket.become(claim)

    def clean_up_time(self) -> float:
        return self._ticket.clean_up_time(clock.now())

    def loss_error(self) -> LockLostError:
        """Why the ticket is no longer valid."""
        reason = self.loss or self._ticket.why_invalid()
        orphaned = reason is LossReason.EXPIRED and not self.loss and self.session.is_closed()
        return LockLostError(self.name, reason, self.fence, LOOP_CLOSED if orphaned else "")

    # For the link and the session

    def answer(self, verb: bytes, reply: Reply, sent: float) -> None:
        now = clock.now()
        step = self._ticket.reply(verb, reply, sent, now)
        if self._poller and type(step[1]) is Granted:
            poller, self._poller = self._poller, None
            poller.granted_by_poll(self, now, shared=self.claim.weight < self.claim.limit)
        self._carry_out(step)
        if type(reply) is Waiting and type(self._ticket.state) is Queued:
            self._poller = self.session.poller_for(self.key, self._backend.backoff)
            self._poller.still_waiting(self, reply, now)

    def request_to_resend(self, verb: bytes, *, in_doubt: bool) -> bytes | None:
        request, outcome = self._ticket.disconnect(verb, clock.now(), in_doubt=in_doubt)
        self._carry_out((None, outcome))
        return request

    def pushed(self, place: int) -> None:
        if self.session.link.replicated:  # The grant counts once a write of ours is acknowledged.
            self.ask()
        else:
            self._carry_out(self._ticket.push(place, clock.now()))

    def ask(self) -> None:
        self._carry_out(self._ticket.ask(clock.now()))

    def check(self) -> None:
        if verb := self._ticket.check()[0]:
            self.session.link.submit(self, verb)

    def come_of_age(self) -> None:
        """The ticket has lasted until a beat, so the watchdog and the patrol take it on."""
        self.young, self._alarm = False, math.inf
        self._carry_out(NOTHING)
        if type(self._ticket.state) is Held:
            self.session.patrol.holders[self] = None

    def on_alarm(self, now: float) -> None:
        self._alarm = math.inf
        ticket, link, outage, connecting = self._ticket, self.session.link, None, False
        if type(ticket.state) is not Held:
            outage, connecting = link.outage(self.key), link.connecting(self.key)
        elif self.leases and not any(lease() for lease in self.leases):
            self.forget()
            log.warning("lock %r was never released and its owner has ended; it expires", self.name)
            return
        self._carry_out(ticket.timer(now, outage, connecting))

    # Steps

    def _carry_out(self, step: Step) -> None:
        """The state has changed already. The owner is told next, and observers last."""
        request, outcome = step
        state, session = self._ticket.state, self.session
        if request:
            session.link.submit(self, request)
        if type(state) is Done:
            session.tickets.pop(self.id, None)
            if self.slot or not self.young:
                session.watchdog.forget(self)
                session.patrol.holders.pop(self, None)
        elif (alarm := state.alarm(self._ticket.asking)) < self._alarm:
            self._alarm = alarm
            session.watchdog.wake(self, alarm)
        if self._poller and type(state) is not Queued:
            poller, self._poller = self._poller, None
            poller.left(self)
        if outcome is None:
            return None
        if type(outcome) is Granted:
            assert type(state) is Held
            self.fence = state.fence
            if not self.young:
                session.patrol.holders[self] = None
            if outcome.vanished or (session.pollers and self._overtook_a_waiter()):
                session.vanished(self.key, self._backend.restart_grace)
        elif outcome is not RELEASED:
            return self._tell(outcome)
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def _overtook_a_waiter(self) -> bool:
        """An exclusive grant can pass an earlier waiter only if Redis has forgotten that one."""
        poller = self.session.pollers.get(self.key)
        return self.claim.weight == WHOLE and poller is not None and poller.first_place < self.fence

    def _tell(self, outcome: Outcome) -> None:
        """The outcomes other than those of a hold that goes well."""
        if type(outcome) is RenewedLate:
            return self.session.reporter.renewed_late(self.address, outcome.seconds)
        if type(outcome) is Vanished:
            return self.session.vanished(self.key, self._backend.restart_grace)
        if self._raises_loss and type(outcome) is outcomes.Lost and not self.outcome.done():
            # The ticket lets go of that future, whose error will refer to the owner's frames.
            awaited, self.outcome = self.outcome, asyncio.Future(loop=self.session.loop)
            awaited.set_exception(LockLostError(self.name, outcome.reason, self.fence))
            awaited.exception()  # The owner may be gone, and the loss is logged anyway.
        if not self.outcome.done():
            self.outcome.set_result(outcome)
        if type(outcome) is outcomes.Lost and self.fence:
            self.loss = outcome.reason
            for lease in list(self.leases):
                if holder := lease():
                    holder.on_loss(self)
            if outcome.reason is LossReason.REMOVED:
                self.session.patrol.loss_found()
            if self.leases or type(self._ticket.state) is Done:  # Someone had entered.
                self.session.reporter.lost(self.address, self.claim, outcome)
        elif type(outcome) is Released and not outcome.confirmed and self.fence and not self.loss:
            log.warning(
                "lock %r is not released yet, still trying: %s",
                self.name,
                outcome.cause or "Redis is slow",
            )
