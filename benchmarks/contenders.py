"""Each library as `async with contender(who, url) as lock`, where `lock(name)` guards a block."""

import contextlib

from redis.asyncio import Redis, RedisCluster

from aiolock import AsyncRedisLock

OURS = "aiolock"
POLLING = {"redis-py": 0.1, "redis-py 10 ms": 0.01, "redis-py 1 ms": 0.001}
UNCONTENDED = [OURS, "redis-py", "pottery", "coredis", "redis-fifo-lock"]  # none of them polls
EVERYONE = [OURS, *POLLING, *UNCONTENDED[2:]]
ON_CLUSTER = [OURS, "redis-py", "coredis"]

TTL = 30
POOL = 4096  # more than any workload has tasks


@contextlib.asynccontextmanager
async def contender(who, url, cluster=False):
    if who == "no lock":
        yield lambda name: contextlib.nullcontext()
    elif who == "coredis":
        import coredis
        from coredis.patterns.lock import Lock

        kind = coredis.RedisCluster if cluster else coredis.Redis
        async with kind.from_url(url, max_connections=POOL) as client:
            yield lambda name: Lock(client, name, timeout=TTL)
    else:
        kind = RedisCluster if cluster else Redis
        async with kind.from_url(url, max_connections=POOL) as client:
            yield _on_redis_py(who, client)


def _on_redis_py(who, client):
    if who == OURS:
        return lambda name: AsyncRedisLock(client, name)
    if who == "pottery":
        from pottery import AIORedlock

        return lambda name: AIORedlock(key=name, masters={client}, auto_release_time=TTL)
    if who == "redis-fifo-lock":
        from redis_fifo_lock import FifoLock

        return lambda name: FifoLock(client, name).hold()
    return lambda name: client.lock(name, timeout=TTL, sleep=POLLING[who])
