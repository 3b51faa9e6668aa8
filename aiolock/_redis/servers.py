"""From a user's client to the primaries behind it. Only its settings are used, never its pool."""

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import SentinelConnectionPool

from .._errors import Name, unavailable
from .wire import Wire

T = TypeVar("T")
Endpoint = tuple[str, int]

FAILURES = (exceptions.RedisError, OSError)
SLOTS = 16384
_STRAGGLERS = 0.25  # seconds to wait for the other sentinels once one has answered
_TIMEOUT = 5.0


class Server(Protocol):
    async def connect(self) -> Wire:
        """Open a wire to the primary."""

    async def vouch(self, wire: Wire) -> int | None:
        """How many replicas those who run failovers expect this primary to have.

        None if nobody runs them. Raises if it is not the primary, or a failover is under way.
        """


class Standalone:
    def __init__(self, client: Redis) -> None:
        self._client = client

    async def connect(self) -> Wire:
        return await Wire.open(self._client.connection_pool.make_connection)

    async def vouch(self, wire: Wire) -> None:
        return None


class Monitored:
    """A primary behind Sentinel. Every sentinel is asked, since at first only one knows of a
    switchover, and the old primary goes on answering for some ten seconds."""

    def __init__(self, client: Redis, pool: SentinelConnectionPool) -> None:
        if not pool.is_master:
            raise ValueError("locks need the primary: use Sentinel.master_for, not slave_for")
        self._client = client
        self._pool = pool
        self._endpoint: Endpoint = ("", 0)  # of the latest wire

    async def connect(self) -> Wire:
        self._endpoint, _ = await self._consult()
        host = getattr(self._pool.sentinel_manager, "_force_master_ip", None) or self._endpoint[0]
        return await Wire.open(partial(self._connection, host, self._endpoint[1]))

    async def vouch(self, wire: Wire) -> int:
        endpoint, replicas = await self._consult()
        if endpoint != self._endpoint:
            raise exceptions.ConnectionError("Sentinel has chosen another primary")
        return replicas

    def _connection(self, host: str, port: int) -> AbstractConnection:
        settings: dict[str, Any] = {**self._pool.connection_kwargs, "host": host, "port": port}
        return self._pool.connection_class(**settings)

    async def _consult(self) -> tuple[Endpoint, int]:
        manager = self._pool.sentinel_manager
        views = await _poll(map(self._ask, manager.sentinels), _STRAGGLERS)
        newest = max(int(primary["config-epoch"]) for primary, _ in views)
        views = [view for view in views if int(view[0]["config-epoch"]) == newest]
        if any("failover_in_progress" in primary["flags"] for primary, _ in views):
            raise exceptions.ConnectionError("Sentinel is failing over")
        primary = views[0][0]
        if int(primary["num-other-sentinels"]) < manager.min_other_sentinels:
            raise exceptions.ConnectionError("fewer sentinels than min_other_sentinels")
        return (primary["ip"], int(primary["port"])), max(replicas for _, replicas in views)

    async def _ask(self, sentinel: Redis) -> tuple[dict[str, str], int]:
        service = self._pool.service_name
        with await Standalone(sentinel).connect() as wire:
            primary = as_dict(await wire.call("SENTINEL", "MASTER", service))
            replicas = map(as_dict, await wire.call("SENTINEL", "REPLICAS", service))
        return primary, sum(
            r["flags"] == "slave" and r["master-link-status"] == "ok" for r in replicas
        )


class ClusterMap:
    """Which primary serves each slot."""

    def __init__(self, client: RedisCluster) -> None:
        self._client = client
        self._known: set[Endpoint] = set()
        self.owners: list[Endpoint | None] = [None] * SLOTS
        self.replicated = False

    def remap(self, host: str, port: int) -> Endpoint:
        return self._client.nodes_manager.remap_host_port(host, port)

    async def refresh(self, avoid: Iterable[Endpoint] = ()) -> None:
        """Believe the first node that answers. If it is behind, a redirect corrects it."""
        manager = self._client.nodes_manager
        seeds = {(node.host, int(node.port)) for node in manager.startup_nodes.values()}
        everyone = list((self._known | seeds).difference(avoid) or self._known | seeds)
        asked = random.sample(everyone, min(len(everyone), 3))
        ranges = (await _poll(map(self._ask, asked), 0))[0]
        for first, last, nodes in ranges:
            self.owners[first : last + 1] = [nodes[0]] * (last + 1 - first)
        self._known = {node for _, _, nodes in ranges for node in nodes}
        self.replicated = any(len(nodes) > 1 for _, _, nodes in ranges)

    def connection(self, endpoint: Endpoint) -> AbstractConnection:
        node = ClusterNode(*endpoint, **self._client.connection_kwargs)
        return node.connection_class(**node.connection_kwargs)

    async def _ask(self, endpoint: Endpoint) -> list[tuple[int, int, list[Endpoint]]]:
        with await Shard(self, endpoint).connect() as wire:
            ranges = await wire.call("CLUSTER", "SLOTS")
        return [
            (first, last, [self.remap((n[0] or b"").decode() or endpoint[0], n[1]) for n in nodes])
            for first, last, *nodes in ranges
        ]


class Shard:
    def __init__(self, cluster: ClusterMap, endpoint: Endpoint) -> None:
        self._cluster = cluster
        self.endpoint = endpoint

    async def connect(self) -> Wire:
        return await Wire.open(partial(self._cluster.connection, self.endpoint))

    async def vouch(self, wire: Wire) -> int:
        # A replica counts until a majority of primaries has declared it failed. So a primary that
        # is cut off, and may be being replaced, goes on expecting it.
        myself = await wire.call("CLUSTER", "MYID")
        ranges = await wire.call("CLUSTER", "SLOTS")
        in_service = {node[2] for _, _, *nodes in ranges for node in nodes}
        expected = 0
        for line in (await wire.call("CLUSTER", "NODES")).splitlines():
            node, _, flags, primary, _, _, _, link, *_ = line.split()
            if primary == myself and b"fail" not in flags.split(b","):
                # One that is reachable but not in service is still making its first copy.
                expected += node in in_service or link != b"connected" or b"fail?" in flags
        return expected


Servers = Standalone | Monitored | ClusterMap


def locate(client: Redis | RedisCluster) -> Servers:
    if isinstance(client, RedisCluster):
        return ClusterMap(client)
    if isinstance(client.connection_pool, SentinelConnectionPool):
        return Monitored(client, client.connection_pool)
    return Standalone(client)


async def primaries(servers: Servers) -> list[Server]:
    if not isinstance(servers, ClusterMap):
        return [servers]
    await servers.refresh()
    return [Shard(servers, owner) for owner in sorted(filter(None, set(servers.owners)))]


async def scan_keys(
    servers: Servers, patterns: list[bytes], subject: Name
) -> AsyncGenerator[list[bytes], None]:
    """Pages of matching keys from every primary."""
    try:
        for server in await asyncio.wait_for(primaries(servers), _TIMEOUT):
            with await asyncio.wait_for(server.connect(), _TIMEOUT) as wire:
                for pattern in patterns:
                    cursor = None
                    while cursor != b"0":
                        page = wire.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                        cursor, keys = await asyncio.wait_for(page, _TIMEOUT)
                        yield keys
    except FAILURES as error:
        raise unavailable(subject, error) from error


def as_dict(reply: dict[bytes, Any] | list[Any]) -> dict[str, str]:
    """A RESP3 map or its RESP2 form, as text."""
    pairs = reply.items() if isinstance(reply, dict) else zip(reply[::2], reply[1::2], strict=True)
    return {key.decode(): value.decode(errors="replace") for key, value in pairs}


async def _poll(questions: Iterable[Awaitable[T]], linger: float) -> list[T]:
    """Ask all at once. Returns the first answer and those within `linger` of it, or raises."""
    tasks = [asyncio.ensure_future(question) for question in questions]
    try:
        pending = set(tasks)
        while pending and all(task.exception() for task in tasks if task.done()):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if pending and linger:
            await asyncio.wait(pending, timeout=linger)
        answered = [task for task in tasks if task.done() and not task.exception()]
        return [task.result() for task in answered or tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
