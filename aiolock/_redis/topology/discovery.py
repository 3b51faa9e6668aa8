"""Finding out, on first use, whether a URL leads to one server or to a node of a Cluster."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from redis import exceptions

from ..connection import Connection
from ..failures import Unsupported, raise_unless_ready
from ..link import Link, LinkOwner, Pause, Sender, Settings
from ..pipeline import Pipeline
from .cluster import ClusterLink
from .cluster_map import ClusterMap
from .settings import ClusterSettings
from .standalone import Standalone
from .url import Url

_HANG_UPS_TO_BELIEVE = 3  # twemproxy hangs up on a command that it lacks, but so may a network.


async def discover(url: Url) -> Connection:
    """Connect to the URL's own address, and set `url.is_cluster`."""
    server = Standalone(url.client)
    for _ in range(_HANG_UPS_TO_BELIEVE):
        connection = await server.connect()
        answered = False
        try:
            raise_unless_ready(await connection.attempt(("PING",)))
            answered = True
            replies = await connection.attempt(("CLUSTER", "SLOTS"), ("INFO", "server"))
            url.is_cluster = _is_cluster(url, *replies)
            return connection
        except BaseException as error:
            hung_up = answered and error is connection.error
            connection.close()
            if not hung_up:
                raise
    url.is_cluster = False
    return await server.connect()


def _is_cluster(url: Url, slots: Any, info: Any) -> bool:
    raise_unless_ready([slots])
    info = info if isinstance(info, bytes) else b""
    if b"_mode:sentinel" in info:
        raise Unsupported("that server is a sentinel; use redis+sentinel://host:port/SERVICE")
    if b"_mode:cluster" in info and isinstance(slots, exceptions.NoPermissionError):
        raise slots
    if isinstance(slots, list) and "path" in url.client.connection_pool.connection_kwargs:
        raise Unsupported("that server is a Cluster node; use redis://host:port")
    return isinstance(slots, list)


class _Unknown(Standalone):
    """A server that is asked what it is, before any request goes to it."""

    def __init__(self, url: Url, on_cluster: Callable[[ClusterSettings], None]) -> None:
        super().__init__(url.client)
        self._url: Url | None = url
        self._on_cluster = on_cluster

    async def connect(self) -> Connection:
        if not (url := self._url):
            return await super().connect()
        connection = await discover(url)
        self._url = None  # Its end is the session's.
        if url.is_cluster:
            connection.close()
            self._on_cluster(ClusterSettings.seeded_by(url.client))
            raise exceptions.ConnectionError("that server is a Cluster node")
        return connection


class DiscoveringLink:
    """A pipeline, which hands its waiting requests to a ClusterLink if it finds a Cluster."""

    def __init__(self, owner: LinkOwner, url: Url, settings: Settings) -> None:
        self._owner = owner
        self._settings = settings
        self._first = Pipeline(owner, _Unknown(url, self._found_cluster), settings)
        self._link: Link = self._first
        self._closed = False
        self.checks_per_patrol = self._first.checks_per_patrol

    def _found_cluster(self, cluster: ClusterSettings) -> None:
        if self._link is self._first and not self._closed:
            self._link = ClusterLink(self._owner, ClusterMap(cluster), self._settings)
            self._first.close()
            for request in self._first.take_stuck():
                self._link.submit(*request)

    @property
    def replicated(self) -> bool:
        return self._link.replicated

    @property
    def settled(self) -> bool:
        return self._link.settled

    @property
    def shares_calls(self) -> bool:
        return self._link.shares_calls

    def submit(self, sender: Sender, verb: bytes) -> None:
        self._link.submit(sender, verb)

    def submit_unhurried(self, sender: Sender, verb: bytes) -> None:
        self._link.submit_unhurried(sender, verb)

    def one_call(self) -> AbstractContextManager[object]:
        return self._link.one_call()

    def listen(self, key: bytes) -> bool:
        return self._link.listen(key)

    def outage(self, key: bytes) -> Exception | None:
        return self._link.outage(key)

    def connecting(self, key: bytes) -> bool:
        return self._link.connecting(key)

    def pause(self, key: bytes) -> Pause:
        return self._link.pause(key)

    def beat(self) -> None:
        self._link.beat()

    def close(self) -> None:
        self._closed = True
        self._link.close()
