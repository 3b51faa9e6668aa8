import asyncio

import pytest

from aiolock import AsyncRedisLock, LockLostError, LockUnavailableError, RedisStore
from tests.support.servers import HOST, Replicated, Server
from tests.support.waiting import line_up, until, visit


@pytest.fixture(params=[1, 2])
def group(request):
    with Replicated(request.param) as group:
        yield group


def restricted(group, *rules):
    group.primary.admin.execute_command(
        "ACL", "SETUSER", "app", "on", ">p", "~*", "&*", "+@all", *rules
    )
    return group.client(username="app", password="p")


@pytest.mark.parametrize("rules", [(), ("-@dangerous",)])
async def test_a_grant_counts_only_once_every_replica_has_it(group, rules):
    lock = AsyncRedisLock(restricted(group, *rules), "name", wait=1)
    async with lock:
        assert all(replica.admin.exists("name") for replica in group.replicas)
    with group.replicas[-1].frozen(), pytest.raises(LockUnavailableError, match="replicas"):
        await visit(lock)
    assert await visit(AsyncRedisLock(group.client(), "name", wait=5))


async def test_a_pushed_grant_waits_for_replicas_too(group):
    entered = []
    async with AsyncRedisLock(RedisStore(group.client(), replicas=0), "name") as holder:
        client = group.client()
        (waiter,) = await line_up(client, "name", [visit(AsyncRedisLock(client, "name"), entered)])
        await until(group.primary.admin.pubsub_channels)
        with group.replicas[-1].frozen():
            await holder.release()
            await asyncio.sleep(0.3)
            assert not entered
    await waiter


async def test_an_unacknowledged_renewal_does_not_count(group):
    lock = AsyncRedisLock(group.client(), "name", ttl=1)
    with pytest.raises(LockLostError, match="not renewed"):
        async with lock:
            with group.replicas[0].frozen():
                await asyncio.sleep(60)


@pytest.mark.parametrize("fate", ["killed", "frozen"])
async def test_a_replica_that_is_lost_for_good_is_given_up(group, fate, caplog):
    client = group.client()
    async with AsyncRedisLock(client, "held") as lease:
        with group.replicas[0].frozen():
            if fate == "killed":
                group.replicas[0].kill()
            await visit(AsyncRedisLock(client, "name", wait=10))
            await lease.extend()
    assert "locks go on without" in caplog.text


async def test_a_fixed_number_never_gives_way_and_zero_never_waits(group):
    group.replicas[0].kill()
    assert await visit(AsyncRedisLock(RedisStore(group.client(), replicas=0), "name", wait=0))
    strict = RedisStore(group.client(), replicas=len(group.replicas))
    with pytest.raises(LockUnavailableError, match="replicas"):
        await visit(AsyncRedisLock(strict, "name", wait=5))


async def test_a_server_that_refuses_wait_still_works(group, caplog):
    client = restricted(group, "-wait")
    assert await visit(AsyncRedisLock(client, "name", wait=1))
    assert "refuses WAIT" in caplog.text
    with pytest.raises(LockUnavailableError):
        await visit(AsyncRedisLock(RedisStore(client, replicas=1), "name", wait=0))


async def test_a_replica_that_attaches_later_is_waited_for(redis, server):
    async with AsyncRedisLock(redis, "name") as lease:
        with Server(f"replicaof {HOST} {server.port}"):

            async def waits():
                await lease.extend()
                return server.calls("wait")

            await until(waits)
            await lease.release()


async def test_a_replica_is_no_place_for_locks(group):
    with pytest.raises(LockUnavailableError, match=r"read.?only"):
        await visit(AsyncRedisLock(group.replicas[0].client(), "name", wait=0))
