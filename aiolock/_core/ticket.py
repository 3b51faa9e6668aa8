"""One claim on one name, from its first request to the answer to its last.

    Requesting -> Queued | Held | Releasing | Done
    Queued     -> Held | Releasing
    Held       -> Lost | Releasing
    Lost       -> Releasing
    Releasing  -> Done

Everything that changes a ticket's state is in this file. Each input (`reply`, `push`, `disconnect`,
`timer`, `release`, and a few smaller ones) is given the time, and returns a `Step`: a verb to send,
and an outcome for the owner. Either may be None. The same inputs always give the same steps.
"""

from math import inf

from .._model import timing
from .._model.errors import LossReason
from .._model.messages import (
    ACQUIRING,
    CHECK,
    EXTEND,
    RELEASE,
    RENEW,
    REST,
    VACATE,
    WAIT,
    WITH_TOMBSTONE,
    Gone,
    Refused,
    Reply,
    Waiting,
)
from .._model.options import Claim, milliseconds
from . import outcomes
from .outcomes import (
    GRANTED,
    RELEASED,
    Busy,
    Granted,
    Outcome,
    Released,
    RenewedLate,
    Unavailable,
    Vanished,
)
from .states import Done, Held, Lost, Queued, Releasing, Requesting, State

Step = tuple[bytes | None, Outcome | None]
NOTHING: Step = (None, None)

_DONE, _BUSY = Done(), Busy()


class Ticket:
    __slots__ = ("_ask_again", "_in_doubt", "asking", "claim", "state")

    def __init__(self, claim: Claim, verb: bytes, deadline: float, now: float) -> None:
        """A ticket whose first request, `verb`, is being sent."""
        self.claim = claim
        patience = timing.ANSWER_TO_WAIT if verb is WAIT else timing.ANSWER_TO_TRY
        answer_by = deadline if deadline > now + patience else now + patience
        self.state: State = Requesting(verb, deadline, answer_by)
        self.asking = True  # A request other than a release is in flight. There is one at most.
        self._ask_again = False  # Something has happened that this request cannot know of.
        self._in_doubt = False  # An acquire went unanswered, so it may have run or may yet.

    # What Redis says

    def reply(self, verb: bytes, reply: Reply, sent: float, now: float) -> Step:
        """The answer to a request that Redis ran no earlier than `sent`."""
        state = self.state
        if type(state) is Releasing:
            if verb is not RELEASE and not _is_release(verb):
                state.stored |= isinstance(reply, int | Waiting)
                return NOTHING
            if type(reply) is int and not self._in_doubt:
                return self._finish(state.outcome)
            return self._reply_to_release(state, verb, reply, sent, now)
        self.asking = False
        if type(state) is Requesting or type(state) is Queued:
            step = self._reply_to_acquire(state, reply, sent, now)
        elif type(state) is Held:
            step = self._reply_to_holder(state, verb, reply, sent + self.claim.ttl, now)
        else:
            return NOTHING
        if self._ask_again:
            self._ask_again = False
            return step[0] or self.ask(now)[0], step[1]
        return step

    def extended(self, reply: Reply, kept_until: float, now: float) -> Step:
        """The answer to a request that the owner sent by hand, to keep the hold `kept_until`."""
        if type(self.state) is Held:
            return self._reply_to_holder(self.state, RENEW, reply, kept_until, now)
        return NOTHING

    def push(self, place: int, now: float) -> Step:
        """Redis has published a grant for the ticket's stay at `place`."""
        state, claim = self.state, self.claim
        if type(state) is Held:
            return NOTHING
        # The grant keeps the expiry that the waiter last confirmed. A claim that needs more than
        # that, or a waiter that has not been heard from lately, has to ask.
        plain = claim.renew and not claim.min_hold
        if plain and type(state) is Queued and state.place == place and now < state.ask_at:
            return self._enter(place, state.kept_until)
        return self.ask(now)

    def disconnect(self, verb: bytes, now: float, *, in_doubt: bool) -> Step:
        """A request will get no reply. If it is `in_doubt`, it may have run or may yet arrive."""
        state = self.state
        if _is_release(verb):
            if type(state) is not Releasing:
                return NOTHING
            if in_doubt:
                # The next copy may find that this one has run.
                state.missed_until = state.held_until = 0
            return self._release_verb(state), None
        self._in_doubt |= in_doubt and verb.startswith(ACQUIRING)
        if type(state) is Releasing and not (state.stored or self._in_doubt):
            return self._finish(state.outcome)  # Redis never saw it, so nothing is left there.
        return self._question(now), None

    def ask(self, now: float) -> Step:
        """Poll, renew or confirm now, whichever fits."""
        if self.asking:
            self._ask_again = True
            return NOTHING
        verb = self._question(now)
        self.asking = verb is not None
        return verb, None

    def check(self) -> Step:
        """Look whether Redis still has the hold, unless a request in flight will tell."""
        if self.asking or type(self.state) is not Held:
            return NOTHING
        self.asking = True
        return CHECK, None

    # What the owner does

    def begin_max_hold(self, seconds: float, now: float) -> Step:
        if type(state := self.state) is Held:
            state.max_hold_ends = now + seconds
            state.valid_until = min(state.valid_until, state.max_hold_ends)
        return NOTHING

    def release(self, now: float, patience: float = 0, *, entered: bool = True) -> Step:
        """Give up the hold or the place. `min_hold` applies only if the owner has `entered`."""
        state = self.state
        if type(state) is Releasing:
            if state.outcome:
                state.outcome = RELEASED  # The owner no longer cares why the ticket was leaving.
            return NOTHING
        return NOTHING if state is _DONE else (self._leave(RELEASED, now, patience, entered), None)

    def become(self, claim: Claim) -> None:
        """Go on under a claim that differs only in asking for less."""
        self.claim = claim

    def forget(self) -> Step:
        """Send nothing more, and leave in Redis whatever it has."""
        return self._finish(RELEASED)

    def move(self) -> Step:
        """The ticket's connection is gone for good, with whatever was on its way there."""
        self._in_doubt = True
        return NOTHING

    # What time does

    @property
    def alarm(self) -> float:
        """When `timer` next has something to do. Calling it sooner is harmless."""
        return self.state.alarm(self.asking)

    def timer(self, now: float, outage: Exception | None, connecting: bool = False) -> Step:
        """`outage` is why Redis is not answering, if it is not. `connecting` excuses silence."""
        state = self.state
        if now < self.alarm:
            return NOTHING
        if connecting and isinstance(state, Requesting | Releasing):
            state.overtime += timing.LOOK_AGAIN_AFTER
        match state:
            case Requesting() if _is_overdue(state, now, outage):
                return self._leave(None, now), Unavailable(outage)
            case Queued() if now >= state.deadline:
                # "Busy" is a claim about now, so it takes Redis's answer to the withdrawal.
                return self._leave(_BUSY, now), None
            case Held() if now >= state.valid_until:
                return self._lose(state, self.why_invalid(), now)
            case Queued() | Held():
                return self.ask(now)
            case Lost():  # Redis may still have it, if an extension ran and its reply never came.
                return self.release(now)
            case Releasing():
                return self._timer_releasing(state, now, outage)
        return NOTHING

    def why_invalid(self) -> LossReason:
        """Why `state.valid_until` has passed."""
        state = self.state
        if type(state) is Held:
            at_limit = state.valid_until == state.max_hold_ends
            return LossReason.MAX_HOLD if at_limit else LossReason.EXPIRED
        return state.reason if type(state) is Lost else LossReason.RELEASED

    def clean_up_time(self, now: float) -> float:
        """How long a block that is being stopped may take to clean up."""
        state, enough = self.state, max(self.claim.margin, timing.CLEAN_UP)
        if not isinstance(state, Held | Lost) or self.why_invalid() is LossReason.REMOVED:
            return timing.CLEAN_UP  # Redis no longer keeps rivals out. Only their grace does.
        until_free = state.kept_until - self.claim.ttl * timing.CLOCK_DRIFT - now
        left = until_free - timing.CLEAN_UP_SPARE
        return min(enough, left) if left > 0 else enough

    # Transitions

    def _reply_to_acquire(
        self, state: Requesting | Queued, reply: Reply, sent: float, now: float
    ) -> Step:
        kept_until = sent + self.claim.ttl
        # A waiter that has not let its place expire gets a new one only if Redis has forgotten it.
        place = state.place if type(state) is Queued and now < state.kept_until else None
        if type(reply) is int:
            return self._enter(reply, kept_until, place is not None and place != reply)
        if type(reply) is Waiting:
            ask_at = timing.renewal_time(kept_until, self.claim.ttl)
            self.state = Queued(reply.place, state.deadline, kept_until, ask_at)
            return NOTHING if place in (None, reply.place) else (None, Vanished())
        outcome: Outcome
        if type(reply) is Refused:
            outcome = Unavailable(reply.cause, final=False) if reply.cause else Busy(reply.holder)
        elif type(reply) is Gone:
            outcome = outcomes.Lost(reply.reason)
        else:
            outcome = Unavailable(reply if isinstance(reply, Exception) else None)
        if self._in_doubt or type(state) is Queued or type(reply) is Gone:
            return self._leave(outcome, now), None
        return self._finish(outcome)

    def _reply_to_holder(
        self, state: Held, verb: bytes, reply: Reply, kept_until: float, now: float
    ) -> Step:
        if now >= state.valid_until:  # A lease that has lapsed never comes back.
            return self._lose(state, self.why_invalid(), now)
        if isinstance(reply, Exception):
            state.error, state.ask_at = reply, now + timing.RETRY_AFTER
            return NOTHING
        if type(reply) is Waiting and verb is WAIT and reply.place == state.fence:
            return NOTHING  # The grant was pushed past the reply to an earlier poll.
        if reply not in (0, state.fence):
            return self._lose(
                state, reply.reason if type(reply) is Gone else LossReason.REMOVED, now
            )
        renewed = verb is RENEW or verb is WAIT
        if not (renewed or state.error):
            return NOTHING
        late, ttl = self._overdue(state, now), self.claim.ttl
        if renewed:
            state.kept_until = max(state.kept_until, kept_until)
        state.valid_until = min(state.kept_until - self.claim.margin, state.max_hold_ends)
        state.error, state.ask_at = None, self._renewal_time(state.kept_until)
        return (None, RenewedLate(late)) if late > timing.late_after(ttl) else NOTHING

    def _reply_to_release(
        self, state: Releasing, verb: bytes, reply: Reply, sent: float, now: float
    ) -> Step:
        """The cases other than a plain confirmation."""
        if isinstance(reply, Exception) and (state.stored or self._in_doubt):
            state.error, state.missed_until, state.held_until = state.error or reply, 0, 0
            state.resend_at = now + timing.RESEND_RELEASE_AFTER
            return NOTHING
        if type(reply) is Gone and reply.unknown_holder and now < state.held_until:
            # The unknown holder is this ticket, unless the name was taken from it unawares. In that
            # case the two would hardly expire together.
            holder, left = reply.unknown_holder
            together = abs(sent + left - state.held_until) < self.claim.margin
            if together and verb is self._release_verb(state):
                state.verb, state.held_until = VACATE + holder, 0
                return state.verb, None
        if type(reply) is Refused and type(state.outcome) is Busy:
            state.outcome = Busy(reply.holder)
        if type(reply) is Gone and now < state.missed_until:
            return self._finish(outcomes.Lost(reply.reason))
        if verb is not self._release_verb(state):  # The doubt arose after this release was sent.
            state.missed_until = state.held_until = 0
            return self._release_verb(state), None
        return self._finish(state.outcome)

    def _timer_releasing(self, state: Releasing, now: float, outage: Exception | None) -> Step:
        verb, outcome, cause = None, None, outage or state.error
        giving_up = now >= state.give_up_at
        if state.outcome and (giving_up or _is_overdue(state, now, cause)):
            outcome, state.outcome = _unconfirmed(state.outcome, cause), None
        if giving_up:
            return self._finish(outcome)
        if now >= state.resend_at:
            verb, state.resend_at = self._release_verb(state), inf
        return verb, outcome

    def _enter(self, fence: int, kept_until: float, vanished: bool = False) -> Step:
        valid_until = kept_until - self.claim.margin
        self.state = Held(fence, kept_until, valid_until, self._renewal_time(kept_until))
        return None, Granted(vanished=True) if vanished else GRANTED

    def _lose(self, state: Held, reason: LossReason, now: float) -> Step:
        patience = self.claim.ttl
        if reason is LossReason.MAX_HOLD:  # The name must be freed even if the owner hangs.
            patience = self.clean_up_time(now)
        elif reason is LossReason.REVOKED:  # It keeps others out for as long as it was extended.
            patience = max(patience, state.kept_until - now)
        self.state = Lost(reason, state.kept_until, now + patience)
        return None, outcomes.Lost(reason, self._overdue(state, now), state.error)

    def _leave(
        self, outcome: Outcome | None, now: float, patience: float = 0, entered: bool = False
    ) -> bytes:
        was, claim = self.state, self.claim
        verb = REST if entered and claim.min_hold else RELEASE
        # The ticket would expire after a ttl, but a request that arrives late starts that afresh.
        give_up_at = now + claim.ttl + timing.WITHDRAW_FOR
        overdue_at = now + (patience or timing.LOOK_AGAIN_AFTER)
        stored = type(was) is not Requesting
        self.state = state = Releasing(verb, outcome, stored, give_up_at, overdue_at)
        if type(was) is Held or (type(was) is Lost and was.reason is not LossReason.REVOKED):
            state.held_until = was.kept_until - claim.ttl * timing.CLOCK_DRIFT
            if entered and type(was) is Held:
                state.missed_until = state.held_until
        return self._release_verb(state)

    def _finish(self, outcome: Outcome | None) -> Step:
        self.state = _DONE
        return None, outcome

    def _question(self, now: float) -> bytes | None:
        state = self.state
        if type(state) is Held:
            if self.claim.renew and state.kept_until <= now + self.claim.ttl:
                return RENEW
            # Redis may be back from a snapshot that is older than the last extension.
            return EXTEND + b"%d" % milliseconds(state.kept_until - now)
        if type(state) is Requesting:
            return state.verb
        return WAIT if type(state) is Queued else None

    def _release_verb(self, state: Releasing) -> bytes:
        return WITH_TOMBSTONE.get(state.verb, state.verb) if self._in_doubt else state.verb

    def _renewal_time(self, kept_until: float) -> float:
        return timing.renewal_time(kept_until, self.claim.ttl) if self.claim.renew else inf

    def _overdue(self, state: Held, now: float) -> float:
        return max(now - self._renewal_time(state.kept_until), 0)


def _is_release(verb: bytes) -> bool:
    return verb in WITH_TOMBSTONE or verb.startswith(VACATE)


def _is_overdue(state: Requesting | Releasing, now: float, outage: Exception | None) -> bool:
    """Whether to stop waiting for an answer. If not, it may be queued behind others: look again.

    Overtime is used up by looking and not by the clock, so a blocked loop costs none of it.
    """
    if now < state.overdue_at:
        return False
    state.overdue_at = now + timing.LOOK_AGAIN_AFTER
    state.overtime -= timing.LOOK_AGAIN_AFTER
    return outage is not None or state.overtime < 0


def _unconfirmed(outcome: Outcome, cause: Exception | None) -> Outcome:
    """What the owner hears in place of `outcome` when Redis does not answer the release."""
    if type(outcome) is Released:
        return Released(confirmed=False, cause=cause)
    return Unavailable(cause) if type(outcome) is Busy else outcome
