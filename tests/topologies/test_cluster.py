import asyncio
import contextlib

import pytest

from aiolock import AsyncRedisLock, AsyncRedisMultiLock, LockUnavailableError, RedisStore
from tests.support.servers import Cluster
from tests.support.waiting import line_up, until, visit

BRACES = ["a", "b", "c", "{a}", "{a", "a}", "a{b", "a{}b", "{}", "}{", "{{a}}", "{a}{b}", "a{}{b}"]


async def test_names_with_any_braces_queue_and_never_alias(cluster):
    client = cluster.client(decode_responses=True)
    async with AsyncRedisMultiLock(client, BRACES, wait=0):
        tasks = [
            await line_up(client, name, [visit(AsyncRedisLock(client, name))]) for name in BRACES
        ]
        assert all(server.keys() for server in cluster.servers)
        assert sorted([lock.name async for lock in RedisStore(client).scan()]) == sorted(BRACES)
    await asyncio.gather(*(task for (task,) in tasks))
    assert cluster.keys() == []


async def test_a_frozen_node_delays_no_other(cluster):
    slow = cluster.owner("a")
    elsewhere = [name for name in "bcdefg" if cluster.owner(name) is not slow]
    warm = cluster.client()
    await visit(AsyncRedisLock(warm, "a"))
    with slow.frozen():
        stuck = asyncio.create_task(visit(AsyncRedisLock(warm, "a", wait=2)))
        for client in (warm, cluster.client()):
            assert await visit(AsyncRedisMultiLock(client, elsewhere, wait=0))
        assert not stuck.done()
        with pytest.raises(LockUnavailableError):
            await stuck
    assert await visit(AsyncRedisLock(warm, "a", wait=10))


async def test_a_lone_holder_renews_at_every_step_of_a_migration(cluster):
    client = cluster.client()
    async with AsyncRedisLock(client, "name") as lease:
        for _ in cluster.migration("name"):
            await lease.extend()
            assert await visit(AsyncRedisLock(client, "{name}:in the same slot", wait=0))
    assert cluster.keys() == []


@pytest.mark.parametrize("leave_after", range(4))
async def test_a_migration_under_a_queue_loses_nothing(cluster, leave_after):
    order, client = [], cluster.client()
    lease = await AsyncRedisLock(client, "name", ttl=1.5).acquire()
    visits = (
        visit(AsyncRedisLock(cluster.client(), "name", ttl=1.5), order, n, 0.1) for n in range(4)
    )
    tasks = await line_up(client, "name", visits)
    for step, _ in enumerate(cluster.migration("name")):
        await asyncio.sleep(0.2)
        if step == leave_after:
            assert lease.valid
            assert not order
            tasks.append(asyncio.create_task(lease.release()))
    await asyncio.wait_for(asyncio.gather(*tasks), 10)
    assert order == [0, 1, 2, 3]
    assert cluster.keys() == []


@pytest.mark.parametrize("how", ["kill", "freeze", "switchover"])
async def test_a_holder_and_its_queue_survive_a_shards_failover(how):
    with Cluster(replicas=1) as cluster, contextlib.ExitStack() as faults:
        order, client, old = [], cluster.client(), cluster.owner("name")
        new = cluster.replica_of(old)
        async with AsyncRedisLock(client, "name") as lease:
            visits = (visit(AsyncRedisLock(cluster.client(), "name"), order, n) for n in range(3))
            tasks = await line_up(client, "name", visits)
            if how == "switchover":
                new.admin.execute_command("CLUSTER", "FAILOVER")
            else:
                old.kill() if how == "kill" else faults.enter_context(old.frozen())
            await until(lambda: new.admin.info("replication")["role"] == "master")
            await visit(AsyncRedisLock(client, "{name}:in the same slot"))
            await lease.extend()
            assert not order
        assert min(await asyncio.wait_for(asyncio.gather(*tasks), 20)) > lease.fence
        assert order == [0, 1, 2]


async def test_a_lost_replica_is_given_up_once_the_cluster_agrees(caplog):
    with Cluster(replicas=1) as cluster:
        lock = AsyncRedisLock(cluster.client(), "name")
        await visit(lock)
        cluster.replica_of(cluster.owner("name")).kill()
        with pytest.raises(LockUnavailableError):
            await lock.acquire(wait=1)
        await visit(lock)
        assert "locks go on without" in caplog.text


async def test_a_frozen_replica_is_given_up_only_while_the_other_primaries_answer():
    with Cluster(replicas=1, timeout=60_000) as cluster:
        client, owner = cluster.client(), cluster.owner("name")
        replica = cluster.replica_of(owner)
        others = [server for server in cluster.servers if server not in (owner, replica)]
        async with AsyncRedisLock(client, "{name}:held", ttl=60):
            with replica.frozen():
                with contextlib.ExitStack() as cut_off:
                    for server in others:
                        cut_off.enter_context(server.frozen())
                    with pytest.raises(LockUnavailableError):
                        await visit(AsyncRedisLock(client, "name", wait=5))
                await visit(AsyncRedisLock(client, "name", wait=20))
