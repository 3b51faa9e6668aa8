"""What is behind a store: its settings, its sessions, and requests that need no ticket."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Hashable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from .._model import timing
from .._model.backoff import Backoff
from .._model.errors import Name, unavailable
from .._model.messages import PEEK
from .._model.names import Address
from .._model.options import WHOLE, Claim
from .._redis.call import Call as Call
from .._redis.link import Link, LinkOwner
from .._redis.link import Settings as Settings
from .._redis.pipeline import Pipeline
from .._redis.topology.cluster import ClusterLink
from .._redis.topology.cluster_map import ClusterMap
from .._redis.topology.discovery import DiscoveringLink
from .._redis.topology.locate import Keys, Source, locate, scan_keys
from .._redis.topology.quorum import QuorumLink
from .._redis.topology.url import Url, url_of
from .lifecycle import session_for
from .origin import Origin, origin_of, origin_of_all
from .session import Session


class LibraryClient(Protocol):
    """A client of redis-py or valkey-py, sync or async."""

    @property
    def execute_command(self) -> Any: ...


Client = LibraryClient | str
Question = tuple[Address, bytes, bytes]  # The name's address, and a ticket's id and terms.


class Backend:
    prefix: bytes
    backoff: Backoff
    restart_grace = 0.0
    origin: Origin
    identity: tuple[Origin, Hashable]  # Equal for stores that can share a session.
    _last_session: weakref.ref[Session] | None = None  # Weak, or it would outlive its loop.

    def connect(self, owner: LinkOwner) -> Link:
        raise NotImplementedError

    def derive(self, prefix: bytes, backoff: Backoff, settings: Settings) -> "RedisBackend":
        """The backend of `RedisStore(this_store, ...)`, for a store that stands in for a client."""
        raise TypeError("expected a client or a URL, not a store, whose settings would be lost")

    def check(self, claim: Claim) -> None:
        """Raise if this store cannot keep the guarantees for `claim`."""

    def check_length(self, seconds: float) -> None:
        """Raise if this store cannot keep a lease for that long."""

    def session(self) -> Session:
        """The running loop's session, which is about to be used."""
        session = self._last_session() if self._last_session else None
        if session is None or session.stopped or session.loop is not asyncio.get_running_loop():
            session = session_for(self.identity, self.connect)
            self._last_session = weakref.ref(session)
        session.used = True
        if session.dozing:
            session.wake()
        return session

    def outage(self, key: bytes) -> Exception | None:
        return self.session().link.outage(key)

    async def are_taken(self, addresses: Sequence[Address]) -> list[bool]:
        return [call.fields != [b"free"] for call in await self._call_each(PEEK, addresses)]

    async def call(self, verb: bytes, address: Address, ticket_id: bytes = b"") -> Call:
        """Send a request and wait for its reply, or raise LockUnavailableError."""
        return (await self._call_each(verb, [address], ticket_id))[0]

    async def _call_each(
        self, verb: bytes, addresses: Sequence[Address], ticket_id: bytes = b""
    ) -> list[Call]:
        calls = await call_all(self.session(), verb, [(each, ticket_id, b"") for each in addresses])
        for (name, _, _), call in zip(addresses, calls, strict=True):
            if isinstance(error := call.reply.result(), Exception):
                raise unavailable(name, error)
        return calls


class RedisBackend(Backend):
    def __init__(self, client: Client, prefix: bytes, backoff: Backoff, settings: Settings) -> None:
        # Holding the client keeps its sessions open.
        self.client: Any = url_of(client) if isinstance(client, str) else client
        self.prefix, self.backoff = prefix, backoff
        self.origin = origin_of(self.client)
        self.identity = (self.origin, settings)
        self.settings, self.restart_grace = settings, settings.restart_grace

    @property
    def source(self) -> Source:
        return self.origin.copy or self.client

    def connect(self, owner: LinkOwner) -> Link:
        source = self.source
        if isinstance(source, Url) and source.is_cluster is None:
            return DiscoveringLink(owner, source, self.settings)
        servers = locate(source)
        if isinstance(servers, ClusterMap):
            return ClusterLink(owner, servers, self.settings)
        return Pipeline(owner, servers, self.settings)

    def scan_keys(
        self, patterns: list[bytes], subject: Name, *, foreign: bool
    ) -> AsyncGenerator[Keys, None]:
        return scan_keys(self.source, patterns, subject, foreign=foreign)


class QuorumBackend(Backend):
    def __init__(self, members: Sequence[RedisBackend], max_ttl: float) -> None:
        self._servers = [s for m in members if not isinstance(s := locate(m.source), ClusterMap)]
        if len(self._servers) < len(members):
            raise TypeError("a quorum is made of independent servers, not of Clusters")
        if len({member.origin for member in members}) < max(len(members), 3):
            raise ValueError("a quorum needs at least 3 clients, each of a different server")
        self.prefix, self.backoff = members[0].prefix, members[0].backoff
        self._settings = members[0].settings
        self._clients = [member.client for member in members]
        self.origin = origin_of_all(self._clients)
        self.identity = (self.origin, (self.prefix, max_ttl, self._settings))
        self._max_ttl = max_ttl

    def connect(self, owner: LinkOwner) -> Link:
        return QuorumLink(owner, self._servers, self.prefix, self._max_ttl, self._settings)

    def check(self, claim: Claim) -> None:
        if claim.limit < WHOLE:
            raise ValueError(
                "a quorum cannot keep a semaphore's limit, since each holder may have another"
                " majority; use a RedisStore"
            )
        self.check_length(max(claim.ttl, claim.min_hold))

    def check_length(self, seconds: float) -> None:
        if seconds > self._max_ttl:
            raise ValueError(
                f"a lease of {seconds:g} s is longer than the quorum's max_ttl of"
                f" {self._max_ttl:g} s; lower ttl or min_hold, or raise max_ttl"
            )


async def call_all(session: Session, verb: bytes, questions: Sequence[Question]) -> list[Call]:
    """Send requests together, and return them answered. Raises LockUnavailableError on silence."""
    link = session.link
    calls = [Call(link, verb, *address[1:], *ticket) for address, *ticket in questions]
    session.calls += 1
    try:
        while calls:  # A connection that is slow to open is waited for.
            was_connecting = any(link.connecting(call.key) for call in calls)
            with suppress(TimeoutError):
                async with session.loop_clock.timeout(timing.ANSWER_TO_CALL):
                    for call in calls:
                        if not call.reply.done():
                            await asyncio.shield(call.reply)
                break
            if not was_connecting or any(link.outage(call.key) for call in calls):
                break
        for ((name, key, _), *_), call in zip(questions, calls, strict=True):
            if call.reply.cancelled() or not call.reply.done():
                raise unavailable(name, link.outage(key))
        return calls
    finally:
        session.calls -= 1
        for call in calls:
            call.reply.cancel()
