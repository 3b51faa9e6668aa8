"""The link to one primary: batching requests, redialling, and resending those that failed."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from redis import exceptions

from .._model import clock, timing
from .._model.log import log
from .codec import Request
from .connection import Connection
from .dialer import Dialer
from .exchange import Exchange, FailedCall
from .failures import Failure, classify, is_refusal
from .grace import Grace
from .link import LinkOwner, Pause, Sender, Settings
from .profile import Profile
from .replicas import Replicas
from .retries import Retries, requests_to_resend
from .server import Server

# Requests in one call. Redis works on one batch while Python builds the next, so within these
# limits a batch is sent once it has half of what has lately been in flight.
_SMALLEST_BATCH, _LARGEST_BATCH = 16, 32
_CROWDED_FOR = 8  # Writes. After requests have come together, more are likely to.


class Router(Protocol):
    """What a Cluster adds to the pipeline of one of its primaries."""

    def redirect(self, request: Request, error: Exception, before_reply: object) -> bool:
        """Take a request whose slot is elsewhere or on the move. Returns False for any other."""

    def unreachable(self) -> None:
        """The primary may have been replaced."""


class Pipeline:
    checks_per_patrol = 1000

    def __init__(
        self, owner: LinkOwner, server: Server, settings: Settings, router: Router | None = None
    ) -> None:
        self.error: Exception | None = None
        self.down_since = clock.now()  # Nothing was written after it. Infinite while connected.
        self.server = server
        self.settings = settings
        self.grace = Grace(owner, settings)
        self.replicas = Replicas(settings.replicas)
        self.retries = Retries()
        self._owner = owner
        self._router = router
        self._up: Exchange | None = None
        self._backlog: list[Request] = []
        self._dialer = Dialer(owner, server, self.replicas, self._connected, self._not_connected)
        self._send_at = _LARGEST_BATCH  # A backlog this long goes without waiting for more.
        self._busiest = 0  # The most requests in flight at once, since the last beat.
        self._gathering = False
        self._flush_is_due = False  # On the next turn of the loop.
        self._unhurried = 0  # How many at the front of the backlog are waiting for company.
        self._timer: asyncio.TimerHandle | None = None  # Sends those if none comes.
        self._crowded = 0  # For so many more writes, a request waits for the end of the turn.
        self._timeouts = 0  # Of connections, since the last good reply.

    @property
    def replicated(self) -> bool:
        return self.replicas.needed > 0

    @property
    def settled(self) -> bool:
        up = self._up
        return not (self._backlog or self.retries or self._dialer.dialing) and (
            not up or up.settled
        )

    def submit(self, sender: Sender, verb: bytes) -> None:
        self._backlog.append((sender, verb))
        if self._flush_is_due and len(self._backlog) < self._send_at:
            return
        if (up := self._up) is None:
            self._dial()
        elif self._gathering:
            pass
        elif len(self._backlog) >= self._send_at:
            self._flush()
        elif not (up.flights or self._crowded):
            self._flush()
            if not self._owner.pollers:  # Under contention the other processes need the CPU more.
                up.stay_awake.keep()
        else:
            self._flush_soon()

    def submit_unhurried(self, sender: Sender, verb: bytes) -> None:
        if self._up is None or len(self._backlog) > self._unhurried:  # It will go soon anyway.
            return self.submit(sender, verb)
        self._backlog.append((sender, verb))
        self._unhurried += 1
        if not self._timer:
            self._timer = self._owner.loop.call_later(timing.RIDE_ALONG_WITHIN, self._flush)

    @property
    def shares_calls(self) -> bool:
        # A proxy would send the whole call to the shard of its first key.
        up = self._up
        return up is not None and up.profile.one_server and not up.profile.memory.single_slot

    @contextmanager
    def one_call(self) -> Iterator[None]:
        self._flush()
        self._gathering = True
        try:
            yield
        finally:
            self._gathering = False
            self._flush(len(self._backlog))

    def submit_name_only(self, request: Request, before: bytes) -> None:
        """Redis refuses several keys in a moving slot unless all exist, but never refuses one."""
        if self._up is None or self._up.closing:  # The ordinary way is redirected back here.
            self.submit(*request)
        elif call := requests_to_resend([request], in_doubt=False):
            self._up.send([call], before)

    def take_stuck(self) -> list[Request]:
        """Give up the requests that wait for a connection."""
        if self._up:
            return []
        stuck, self._backlog = self._backlog, []
        return stuck

    def listen(self, key: bytes) -> bool:
        return self._up is not None and self._up.listen()

    def outage(self, key: bytes) -> Exception | None:
        if self.error is None and self._up and self._up.heartbeat.quiet:
            return exceptions.TimeoutError("Redis is not answering")
        return self.error or self.retries.errors.get(key)

    def connecting(self, key: bytes) -> bool:
        return self._dialer.dialing and not self.error

    def pause(self, key: bytes) -> Pause:
        return self.grace.pause

    def beat(self) -> None:
        self._send_at = min(max((self._busiest + 1) // 2, _SMALLEST_BATCH), _LARGEST_BATCH)
        self._busiest = 0
        for request in self.retries.due():
            self.submit(*request)
        if self.settled:  # What went wrong before says nothing about the next request.
            self.error, self._dialer.failures = None, 0
            self.retries.errors.clear()
            if self._up:
                self._timeouts = 0
        if self._up:
            self._up.beat(self._timeouts)
        else:
            self._dialer.beat(needed=bool(self._backlog))
            self._dial()  # In case the application has cancelled every task.

    def close(self) -> None:
        self._dialer.close()
        self._hang_up()

    # Sending

    def _flush_soon(self) -> None:
        self._owner.loop.call_soon(self._flush)
        self._flush_is_due = True

    def _flush(self, batch: int = _LARGEST_BATCH) -> None:
        requests, up, unhurried = self._backlog, self._up, self._unhurried
        self._flush_is_due = False
        if self._timer:
            self._timer.cancel()
            self._timer, self._unhurried = None, 0
        if not requests or up is None or up.closing:
            return
        self._backlog = []
        if len(requests) > unhurried + 1 or (up.flights and len(requests) > unhurried):
            self._crowded = _CROWDED_FOR
        elif self._crowded:
            self._crowded -= 1
        if up.refusal or self.replicas.refusal:
            requests = [each for each in requests if not up.refuse(*each)]
        size = batch if len(requests) > 1 and self.shares_calls else 1
        if len(requests) > (share := max(self._owner.loop_clock.items_per_turn, size)):
            requests, self._backlog = requests[:share], requests[share:]
            self._flush_soon()
        if len(requests) > size:
            up.send([requests[i : i + size] for i in range(0, len(requests), size)])
        elif requests:
            up.send([requests])
        self._busiest = max(self._busiest, up.in_flight)

    # Replies

    def sort_out(self, failed: list[FailedCall], sent: float, before_reply: object) -> None:
        up = self._up
        assert up
        not_run: list[Request] = []
        for call, error in failed:
            if self._router and self._router.redirect(call[0], error, before_reply):
                continue
            if isinstance(error, exceptions.NoScriptError):
                up.profile.has_script = False
                self.grace.script_missing(up.connection, up.profile, call[0][0].key)
                not_run += call
            elif (failure := classify(error)) is Failure.NOT_NOW:
                # Hanging up now would leave in doubt the requests that are about to be refused.
                up.closing = self.error = error
                not_run += call
            elif failure is Failure.IN_DOUBT:
                self.grace.error_reply(up.profile, error)
                for sender, verb in call:
                    self.retries.add(sender, verb, error)
            elif len(call) == 1:
                call[0][0].answer(call[0][1], error, sent)
            else:  # They are sent singly, so that one bad key fails alone.
                up.profile.memory.single_slot |= isinstance(error, exceptions.ClusterCrossSlotError)
                if singles := [[each] for each in requests_to_resend(call, in_doubt=False)]:
                    up.send(singles)
        self._backlog[:0] = requests_to_resend(not_run, in_doubt=False)
        self._flush()

    def succeeded(self) -> None:
        if not (self._up and self._up.closing):
            self.error, self._dialer.failures, self._timeouts = None, 0, 0

    # Connecting

    def _dial(self) -> None:
        if self._backlog:  # A Cluster's calls cannot span slots, so there is no need for proof.
            self._dialer.start(None if self._router else self._backlog[0][0].key)

    def _connected(self, connection: Connection, profile: Profile) -> None:
        connection.on_break, self.down_since = self._broken, math.inf
        self._backlog = requests_to_resend(self._backlog, in_doubt=False)
        self._up = Exchange(self._owner, self, connection, profile)
        self.grace.connected(profile)
        self._flush()

    def _not_connected(self, error: Exception) -> None:
        self._failed(error)
        if is_refusal(error):
            requests, self._backlog = self._backlog, []
            for sender, verb in requests:
                sender.answer(verb, error, clock.now())
        self._redial()

    def _broken(self, error: Exception) -> None:
        assert self._up
        self._failed(error)
        self._timeouts += isinstance(error, exceptions.TimeoutError)
        unanswered = self._up.unanswered()
        self._hang_up()
        self._backlog[:0] = requests_to_resend(unanswered, in_doubt=True)
        self._redial()
        self._owner.recheck()  # Redis may have restarted.

    def _failed(self, error: Exception) -> None:
        log.debug("connection to Redis failed: %s", error)
        self.error = error
        self._dialer.failures += 1
        self.grace.interrupted()

    def _redial(self) -> None:
        self._backlog = requests_to_resend(self._backlog, in_doubt=False)
        self._dial()
        if self._router:
            self._router.unreachable()

    def _hang_up(self) -> None:
        if self._up:
            self._up.close()
        self._up, self.down_since, self._flush_is_due = None, clock.now(), False
