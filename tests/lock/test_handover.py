"""A name passes to the next waiter of the same process before Redis has heard the release."""

import asyncio
import contextlib
import time

import pytest

from aiolock import AsyncRedisLock, AsyncRedisRWLock, LockLostError
from tests.support.servers import Replicated
from tests.support.waiting import line_up, queued, visit


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """Every hold counts as brief, however slow this machine is."""
    monkeypatch.setattr("aiolock._ticket._BRIEF", 600)


async def turns():
    """Long enough for a handover, which needs no I/O."""
    for _ in range(20):
        await asyncio.sleep(0)


async def test_a_run_of_waiters_enters_in_order_while_redis_is_silent(redis, server):
    order, lock = [], AsyncRedisLock(redis, "name")
    lease = await lock.acquire()
    tasks = await line_up(redis, "name", (visit(lock, order, n) for n in range(3)))
    with server.frozen():
        leaving = asyncio.create_task(lease.release())
        await turns()
        assert order == [0, 1, 2]
        assert not any(task.done() for task in (leaving, *tasks))  # exit waits for Redis
    fences = [lease.fence, *await asyncio.gather(*tasks), await visit(lock)]
    assert fences == sorted(set(fences))
    assert server.keys() == []


async def test_a_waiter_of_another_process_is_not_overtaken(redis, server):
    order = []
    async with AsyncRedisLock(redis, "name"):
        clients = {"other": server.client(), "own": redis}
        visits = (visit(AsyncRedisLock(c, "name"), order, who) for who, c in clients.items())
        tasks = await line_up(redis, "name", visits)
    await asyncio.gather(*tasks)
    assert order == ["other", "own"]


async def test_a_reader_that_leaves_lets_no_writer_past_another_reader(redis, server):
    order = []
    async with AsyncRedisRWLock(server.client(), "name").read():
        async with AsyncRedisRWLock(redis, "name").read():
            (task,) = await line_up(redis, "name", [visit(AsyncRedisLock(redis, "name"), order)])
        await turns()
        assert not order
    await task


async def test_min_hold_is_not_cut_short(redis):
    order = []
    async with AsyncRedisLock(redis, "name", min_hold=60):
        (task,) = await line_up(redis, "name", [visit(AsyncRedisLock(redis, "name"), order)])
    await turns()
    assert not order
    task.cancel()


async def test_a_waiter_with_a_shorter_ttl_does_not_enter_on_a_longer_one(redis, server):
    """If it hung on entry, the name would stay taken for longer than it asked."""
    order, lease = [], await AsyncRedisLock(redis, "name").acquire()
    (task,) = await line_up(redis, "name", [visit(AsyncRedisLock(redis, "name", ttl=20), order)])
    with server.frozen():
        leaving = asyncio.create_task(lease.release())
        await turns()
        assert not order
    await asyncio.gather(leaving, task)


async def test_a_follower_that_blocks_the_loop_costs_the_leaver_nothing(redis):
    lock = AsyncRedisLock(redis, "name", ttl=1.5)

    async def hang():
        with contextlib.suppress(LockLostError):
            async with lock:
                time.sleep(1.3)  # past the leaver's expiry, while it still waits for its release

    async with lock as lease:
        (follower,) = await line_up(redis, "name", [hang()])
        await asyncio.sleep(0.3)
    assert await lease.wait_lost() == "released"
    await follower


async def test_with_a_replica_the_waiter_needs_an_acknowledged_grant():
    with Replicated(1) as group:
        order, lock = [], AsyncRedisLock(redis := group.primary.client(), "name")
        lease = await lock.acquire()
        (task,) = await line_up(redis, "name", [visit(lock, order)])
        with group.primary.frozen():
            leaving = asyncio.create_task(lease.release())
            await turns()
            assert not order
        await asyncio.gather(leaving, task)


async def test_the_follower_is_out_when_the_hold_it_entered_on_expires(redis, proxy):
    """Its own ticket lasts longer, but is only a waiter to a Redis that never got the release."""
    client = proxy.client()
    lease = await AsyncRedisLock(client, "name", ttl=3).acquire()
    (follower,) = await line_up(redis, "name", [AsyncRedisLock(client, "name", ttl=3).acquire()])
    with proxy.black_hole():
        remaining, leaving = lease.remaining, asyncio.create_task(lease.release())
        passed = await follower
        assert 0 < passed.remaining <= remaining
        async with AsyncRedisLock(redis, "name"):
            assert not passed.valid
    await asyncio.gather(leaving, passed.release())


@pytest.mark.parametrize("fault", ["lose_reply", "withhold"])
async def test_the_follower_keeps_the_name_through_a_lost_release(redis, proxy, fault):
    lock = AsyncRedisLock(proxy.client(), "name")
    async with lock:
        (follower,) = await line_up(redis, "name", [lock.acquire()])
        (rival,) = await line_up(redis, "name", [visit(AsyncRedisLock(redis, "name"))], behind=1)
        trap = getattr(proxy, fault)(b"pass")
    assert trap.sprung.is_set()
    if fault == "withhold":
        trap.deliver()
    lease = await follower
    await lease.extend()
    await queued(redis, "name", 1)
    await lease.release()
    assert await rival > lease.fence
    assert not await lock.locked()


async def test_the_follower_is_told_if_the_hold_it_entered_on_was_gone(redis):
    lock = AsyncRedisLock(redis, "name", ttl=600)
    with contextlib.suppress(LockLostError):
        async with lock:
            (follower,) = await line_up(redis, "name", [visit(lock, hold=60)])
            await redis.set("name", "a rival's")
    with pytest.raises(LockLostError, match="no longer has it"):
        await follower
    assert await redis.get("name") == b"a rival's"


async def test_after_a_long_hold_the_waiter_enters_only_if_redis_agrees(redis, monkeypatch):
    monkeypatch.undo()
    order, lock = [], AsyncRedisLock(redis, "name")
    with pytest.raises(LockLostError):
        async with lock:
            (waiter,) = await line_up(redis, "name", [visit(lock, order)])
            await asyncio.sleep(0.1)
            await redis.set("name", "a rival's")
    await queued(redis, "name", 1)
    assert not order
    await redis.delete("name")
    await waiter


async def test_a_run_of_handovers_ends_once_redis_says_that_the_name_is_gone(redis, proxy):
    order, lock = [], AsyncRedisLock(proxy.client(), "name")
    lease = await lock.acquire()
    gates = [asyncio.Event() for _ in range(3)]

    async def hold(n):
        with contextlib.suppress(LockLostError):
            async with lock:
                order.append(n)
                await gates[n].wait()

    tasks = await line_up(redis, "name", map(hold, range(3)))
    await redis.set("name", "a rival's")
    gates[0].set()
    await lease.release()  # by its reply the name has passed through the first to the second
    gates[1].set()
    await asyncio.gather(*tasks[:2])
    assert 2 not in order
    gates[2].set()
    await redis.delete("name")
    await tasks[2]
