"""Where locks live, and the settings that belong to a deployment rather than to one lock."""

from collections.abc import AsyncIterator, Hashable, Iterable
from typing import Literal

from redis.asyncio import Redis, RedisCluster

from . import _inspect
from ._backoff import Backoff
from ._errors import Name
from ._link import Host, Link
from ._names import address
from ._options import MIN_TTL, WHOLE, Claim, Duration, count, encode, flag, seconds
from ._redis.channel import Channel
from ._redis.cluster import ClusterLink
from ._redis.locate import locate
from ._redis.quorum import QuorumLink
from ._redis.shards import ClusterMap
from ._session import Session, session_for

Client = Redis | RedisCluster
DEFAULT_BACKOFF = Backoff()


class Store:
    """Base of `RedisStore` and `QuorumStore`."""

    _prefix: bytes
    _backoff: Backoff
    _origin: Hashable  # equal for stores on the same clients
    _identity: Hashable  # equal for stores that can share a session

    def _connect(self, host: Host) -> Link:
        raise NotImplementedError

    def _check(self, claim: Claim) -> None:
        """Raise if this store cannot keep the guarantees for `claim`."""

    def _session(self) -> Session:
        return session_for(self._identity, self._connect)


class RedisStore(Store):
    """Locks on one Redis: standalone, behind Sentinel, or a Cluster.

    `prefix` goes before every name. `replicas` is how many replicas must acknowledge a grant or
    renewal: "auto" for all that are attached, a number, or 0 for none. With `notify=False` waiters
    only poll, at the pace of `backoff`. Only the client's settings are used, never its connections.
    """

    def __init__(
        self,
        client: Client,
        *,
        prefix: str | bytes = "",
        replicas: int | Literal["auto"] = "auto",
        notify: bool = True,
        backoff: Backoff = DEFAULT_BACKOFF,
    ) -> None:
        if not isinstance(client, Client):
            kind = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(
                f"expected a store or a redis.asyncio client (Redis, RedisCluster or"
                f" Sentinel.master_for), not {kind}"
            )
        if not isinstance(prefix, str | bytes):
            raise TypeError(f"prefix must be str or bytes, not {prefix!r}")
        if not isinstance(backoff, Backoff):
            raise TypeError(f"backoff must be a Backoff, not {backoff!r}")
        self._client = client
        self._prefix = encode(prefix) if isinstance(prefix, str) else prefix
        self._replicas = None if replicas == "auto" else count("replicas", replicas, least=0)
        self._notify = flag("notify", notify)
        self._backoff = backoff
        self._origin = id(client)  # a session keeps its client alive, so the id is not reused
        self._identity = (self._origin, replicas, notify)

    async def inspect(self, name: Name) -> _inspect.LockInfo:
        """Who holds `name`, and who waits for it."""
        return await _inspect.inspect(self._session(), address(self._prefix, name))

    async def scan(self, pattern: Name | None = None) -> AsyncIterator[_inspect.LockInfo]:
        """Every lock in use, found with SCAN.

        With a glob `pattern`, only the names that match; foreign keys that match are included.
        """
        async for page in self._scan_pages(pattern):
            for lock in page.locks:
                yield lock

    async def revoke(self, name: Name, *, fence: int | None = None, now: bool = False) -> bool:
        """End the leases on `name`, or only the one with `fence`. Returns whether there was one.

        The holder is told, and the name passes on once it has left or its lease is over. With
        `now=True` it passes on at once, while the holder may still be running. A foreign key is
        never touched.
        """
        if fence is not None and (isinstance(fence, bool) or not isinstance(fence, int)):
            raise TypeError(f"fence must be a whole number, not {fence!r}")
        where = address(self._prefix, name)
        return await _inspect.revoke(self._session(), where, fence, now=flag("now", now))

    def _scan_pages(self, pattern: Name | None) -> AsyncIterator[_inspect.Page]:
        return _inspect.scan(self._session, locate(self._client), self._prefix, pattern)

    def _connect(self, host: Host) -> Link:
        servers = locate(self._client)
        if isinstance(servers, ClusterMap):
            return ClusterLink(host, servers, self._replicas, self._notify)
        return Channel(host, servers, self._replicas, self._notify)


class QuorumStore(Store):
    """Locks on a majority of independent servers, which works while a minority is down.

    A server that lost its data has no vote for `max_ttl`, so no lease may be longer, and every
    process must use the same value. Waiters retry at the pace of `backoff`, in no fixed order.
    """

    def __init__(
        self,
        clients: Iterable[Redis],
        *,
        max_ttl: Duration = 60,
        prefix: str | bytes = "",
        backoff: Backoff = DEFAULT_BACKOFF,
    ) -> None:
        members = [RedisStore(client, prefix=prefix, backoff=backoff) for client in clients]
        self._servers = [s for m in members if not isinstance(s := locate(m._client), ClusterMap)]
        if len(self._servers) < len(members):
            raise TypeError("a quorum is made of independent servers, not of Clusters")
        self._origin = frozenset(member._origin for member in members)
        if len(self._origin) < max(len(members), 3):
            raise ValueError("a quorum needs at least 3 clients, each of a different server")
        self._max_ttl = seconds("max_ttl", max_ttl, least=MIN_TTL)
        self._prefix, self._backoff = members[0]._prefix, backoff
        self._identity = (self._origin, self._prefix, self._max_ttl)

    def _connect(self, host: Host) -> Link:
        return QuorumLink(host, self._servers, self._prefix, self._max_ttl)

    def _check(self, claim: Claim) -> None:
        if claim.limit < WHOLE:
            raise ValueError(
                "a quorum cannot keep a semaphore's limit, since each holder may have another"
                " majority; use a RedisStore"
            )
        if (longest := max(claim.ttl, claim.min_hold)) > self._max_ttl:
            raise ValueError(
                f"a lease of {longest:g} s is longer than the quorum's max_ttl of"
                f" {self._max_ttl:g} s; lower ttl or min_hold, or raise max_ttl"
            )


def as_store(store: Store | Client) -> Store:
    """A bare client means a RedisStore with the defaults."""
    return store if isinstance(store, Store) else RedisStore(store)
