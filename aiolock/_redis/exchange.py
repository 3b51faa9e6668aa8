"""Requests and their replies on one connection, with all else that lives and dies with it."""

from collections import deque
from typing import Any, NamedTuple, Protocol

from .._model import clock
from .._model.messages import RELEASE, TRY, TRY_ANY, WAIT
from . import eviction
from .acknowledgements import UNACKNOWLEDGED, Acknowledgements
from .address_watch import AddressWatch
from .codec import Request, decode, encode
from .connection import Connection
from .grace import Grace
from .heartbeat import Heartbeat
from .link import Link, LinkOwner, Sender, Settings
from .profile import Profile
from .replicas import Replicas
from .retries import Retries
from .server import Server
from .stay_awake import StayAwake
from .subscriber import Subscriber
from .sweeper import Sweeper

FailedCall = tuple[list[Request], Any]  # With its error reply.


class Flight(NamedTuple):
    """One write."""

    calls: list[list[Request]]  # Each is one call of the script.
    sent: float


class ExchangeOwner(Link, Protocol):
    """What outlives the connection."""

    error: Exception | None
    server: Server
    settings: Settings
    grace: Grace
    replicas: Replicas
    retries: Retries

    def sort_out(self, failed: list[FailedCall], sent: float, before_reply: object) -> None:
        """`before_reply` answers the command that went before a name-only call, or is None."""

    def succeeded(self) -> None: ...


class Exchange:
    def __init__(
        self, session: LinkOwner, owner: ExchangeOwner, connection: Connection, profile: Profile
    ) -> None:
        self.connection = connection
        self.profile = profile
        self.flights: deque[Flight] = deque()
        self.in_flight = 0  # How many requests those carry.
        self.stay_awake = StayAwake(session.loop, self.flights)
        self.heartbeat = Heartbeat(session, connection, profile, self._read_profile)
        self.refusal: Exception | None = None  # Why no new ticket may be made.
        self.closing: Exception | None = None  # Nothing more is sent, but replies are awaited.
        self._session = session
        self._owner = owner
        self._replicas = owner.replicas
        self._acknowledgements = Acknowledgements(
            connection, profile, owner.replicas, owner.succeeded
        )
        self._sweeper = Sweeper(owner, connection, profile)
        self._address_watch = AddressWatch(session, owner.server, connection, profile)
        self._subscriber: Subscriber | None = None  # Here, so that a deposed primary cannot push.
        self._protection = eviction.NAME_ALONE
        self._choose_protection()

    @property
    def settled(self) -> bool:
        subscriber_settled = not self._subscriber or self._subscriber.settled
        return subscriber_settled and self._acknowledgements.settled and not self.connection.pending

    def listen(self) -> bool:
        if not self._subscriber and self._owner.settings.notify and not self.profile.hangs_up:
            self._subscriber = Subscriber(self._session, self.connection.make_another, self.profile)
        return bool(self._subscriber and self._subscriber.subscribed)

    def beat(self, timeouts: int) -> None:
        self.stay_awake.beat()
        self._acknowledgements.beat()
        if self._subscriber:
            self._subscriber.beat()
        if self._protection is eviction.PINNED:
            self._sweeper.beat()
        if clock.now() < self._replicas.watch_address_until:
            self._address_watch.beat()
        self.heartbeat.beat(timeouts)

    def close(self) -> None:
        self.connection.close()
        self.flights.clear()
        if self._subscriber:
            self._subscriber.close()

    def unanswered(self) -> list[Request]:
        in_flight = [each for flight in self.flights for call in flight.calls for each in call]
        return self._acknowledgements.unacknowledged() + in_flight

    def refuse(self, sender: Sender, verb: bytes) -> bool:
        """Fail a request that the server is known to be unfit for, without sending it."""
        why = self.refusal if verb.startswith((WAIT, TRY, TRY_ANY)) else None
        if why := why or (None if verb in UNACKNOWLEDGED else self._replicas.refusal):
            self._session.loop.call_soon(sender.answer, verb, why, clock.now())
        return why is not None

    def send(self, calls: list[list[Request]], before: bytes = b"") -> None:
        """With a command to go `before` them, the calls declare only the name's key."""
        profile, subscriber = self.profile, self._subscriber
        flags = (b"1" if subscriber and subscriber.subscribed else b"0") + self._protection
        data, name_only = ([before], True) if before else ([], False)
        for call in calls:
            data.append(encode(call, cached=profile.has_script, flags=flags, name_only=name_only))
            profile.has_script = True
            self.in_flight += len(call)
        self.flights.append(Flight(calls, clock.now()))
        self.connection.send(b"".join(data), len(data), self._answered)
        if self._replicas.needed and any(v not in UNACKNOWLEDGED for c in calls for _, v in c):
            self._acknowledgements.requests_sent()

    def _answered(self, replies: list[Any]) -> None:
        owner, (calls, sent) = self._owner, self.flights.popleft()
        acknowledged = self._replicas.needed and not self._replicas.refusal
        grace, memory, errors, failed = owner.grace, self.profile.memory, owner.retries.errors, []
        for call, results in zip(calls, replies[-len(calls) :], strict=True):
            self.in_flight -= len(call)
            if len(call) == 1 and type(results) in (int, bytes, list):  # A lone reply comes bare.
                results = [results]
            elif type(results) is not list:
                failed.append((call, results))
                continue
            for (sender, verb), reply in zip(call, results, strict=True):
                if type(reply) is int:
                    pass
                elif verb == RELEASE and type(reply) is bytes:  # It has let in a waiter of ours.
                    self._session.pushed(reply)
                    reply = 1
                elif isinstance(reply := decode(reply), Exception):
                    failed.append(([(sender, verb)], reply))
                    continue
                if errors and (error := errors.pop(sender.key, None)):
                    grace.recovered(self.profile, error)
                if grace.signs_heeded != memory.signs_seen:
                    grace.serving(memory)
                if acknowledged:
                    self._acknowledgements.deliver(sender, verb, reply, sent)
                else:
                    sender.answer(verb, reply, sent)
        if failed:
            owner.sort_out(failed, sent, replies[0] if len(replies) > len(calls) else None)
        if self.closing and not self.flights:
            self.connection.fail(self.closing)
        elif owner.error and not acknowledged:
            owner.succeeded()

    def _read_profile(self) -> None:
        self._replicas.recount(self.profile)
        self._owner.grace.heard(self.profile)
        self._choose_protection()
        if self.refusal and self._session.holding:
            self.profile.memory.warn_once(f"takes no new locks: {self.refusal}")

    def _choose_protection(self) -> None:
        protection = eviction.protection(self.profile)
        self._protection = protection or eviction.BOTH_KEYS
        allowed = protection or self._owner.settings.allow_eviction
        self.refusal = None if allowed else eviction.refusal(self.profile)
