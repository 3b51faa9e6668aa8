"""Holding replies back until the replicas have the writes behind them.

A WAIT covers all that was sent before it, and blocks all that is sent after it. So while one is
blocked no other is sent, and the next one covers everything that came meanwhile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._model import clock, timing
from .._model.messages import (
    CHECK,
    INSPECT,
    INSPECT_HOLDERS,
    PEEK,
    SWEEP,
    WITH_TOMBSTONE,
    Gone,
    Reply,
)
from .codec import Request, pack
from .connection import Connection
from .link import Sender
from .profile import Profile
from .replicas import Replicas

# Verbs whose replies promise nothing.
UNACKNOWLEDGED = {CHECK, PEEK, INSPECT, INSPECT_HOLDERS, SWEEP, *WITH_TOMBSTONE}

# Where the replicas are nearer to the primary than we are, several WAITs fit into one round trip.
_WAITS_FOR_NEAR_REPLICAS = 4


class Acknowledgements:
    """For one connection."""

    def __init__(
        self,
        connection: Connection,
        profile: Profile,
        replicas: Replicas,
        on_success: Callable[[], None],
    ) -> None:
        self._connection = connection
        self._profile = profile
        self._replicas = replicas
        self._on_success = on_success
        self._held_back: list[tuple[Sender, bytes, Reply, float]] = []
        self._releases: list[Request] = []  # Answered, but perhaps not on the replicas yet.
        self._waits = 0
        self._most_waits = 1
        # A WAIT that is likely to block would keep the requests behind it from finding a loss.
        self._doubtful = replicas.needed > len(profile.replicas)

    @property
    def settled(self) -> bool:
        return not (self._held_back or self._releases)

    def requests_sent(self) -> None:
        """Follow them with a WAIT at once if that blocks nothing, which saves a round trip."""
        if self._waits < self._most_waits and not self._doubtful:
            self._wait()

    def deliver(self, sender: Sender, verb: bytes, reply: Reply, sent: float) -> None:
        # A loss is told at once, because a server that has restarted has no replicas yet.
        if verb not in UNACKNOWLEDGED and type(reply) is not Gone:
            self._held_back.append((sender, verb, reply, sent))
            if not self._waits:  # Replies come in order, so any WAIT in flight is behind this one.
                self._wait()
            return
        if verb in WITH_TOMBSTONE:
            self._releases.append((sender, verb))
        sender.answer(verb, reply, sent)

    def beat(self) -> None:
        if self._releases and not self._waits:
            self._wait()

    def unacknowledged(self) -> list[Request]:
        """What a failover may have lost, now that the connection has broken."""
        releases = [
            (sender if type(sender) is _Echo else _Echo(sender), verb)
            for sender, verb in self._releases
        ]
        return releases + [(sender, verb) for sender, verb, _, _ in self._held_back]

    def _wait(self) -> None:
        needed, patience = self._replicas.needed, self._replicas.patience
        self._waits += 1
        done = partial(self._answered, needed, clock.now())
        self._connection.send(pack(("WAIT", needed, int(patience * 1000))), 1, done, patience)

    def _answered(self, needed: int, sent: float, replies: list[Any]) -> None:
        self._waits -= 1
        if error := self._replicas.shortfall(replies[0], needed, sent, self._profile):
            return self._connection.fail(error)
        self._doubtful = False
        near = clock.now() - sent < 2 * self._profile.round_trip
        self._most_waits = _WAITS_FOR_NEAR_REPLICAS if near else 1
        held_back, self._held_back, self._releases = self._held_back, [], []
        self._on_success()
        for sender, verb, reply, sent in held_back:
            sender.answer(verb, reply, sent)


class _Echo:
    """Repeats a release whose ticket is done, or a new primary would keep the name for a ttl."""

    def __init__(self, sender: Sender) -> None:
        self.key, self.queue, self.id = sender.key, sender.queue, sender.id
        self.terms, self.born = sender.terms, sender.born
        self._until = clock.now() + timing.REPEAT_RELEASE_FOR

    def answer(self, verb: bytes, reply: Reply, sent: float) -> None:
        pass

    def request_to_resend(self, verb: bytes, *, in_doubt: bool) -> bytes | None:
        return verb if clock.now() < self._until else None
