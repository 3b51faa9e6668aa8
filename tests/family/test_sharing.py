"""Semaphores, readers and writers, several names, and nesting."""

import asyncio
import itertools

import pytest

from aiolock import (
    AsyncRedisLock,
    AsyncRedisMultiLock,
    AsyncRedisRWLock,
    AsyncRedisSemaphore,
    LockBusyError,
    LockLostError,
    RedisStore,
)
from tests.support.waiting import line_up, queued, visit


async def test_a_semaphore_is_full_but_never_above_its_limit_when_work_outlasts_ttl(redis):
    inside = most = 0

    async def call():
        nonlocal inside, most
        async with AsyncRedisSemaphore(redis, "name", limit=3, ttl=0.6):
            inside += 1
            most = max(most, inside)
            await asyncio.sleep(0.7)
            inside -= 1

    await asyncio.gather(*(call() for _ in range(7)))
    assert most == 3


async def test_a_dead_holders_permits_return_and_the_others_keep_theirs(redis, server):
    dead = await AsyncRedisSemaphore(
        redis, "name", limit=3, weight=2, ttl=0.3, renew=False
    ).acquire()
    async with AsyncRedisSemaphore(redis, "name", limit=3) as live:
        await visit(AsyncRedisSemaphore(server.client(), "name", limit=3, weight=2))
        assert not dead.valid
        await live.extend()


async def test_a_heavy_claim_is_not_overtaken(redis):
    order = []
    async with AsyncRedisSemaphore(redis, "name", limit=3):
        visits = (
            visit(AsyncRedisSemaphore(redis, "name", limit=3, weight=w), order, w) for w in (3, 1)
        )
        tasks = await line_up(redis, "name", visits)
        assert await AsyncRedisSemaphore(redis, "name", limit=3).try_acquire() is None
    await asyncio.gather(*tasks)
    assert order == [3, 1]


async def test_when_a_heavy_waiter_gives_up_those_behind_it_enter(redis):
    async with AsyncRedisSemaphore(redis, "name", limit=2):
        visits = (visit(AsyncRedisSemaphore(redis, "name", limit=2, weight=w)) for w in (2, 1))
        heavy, light = await line_up(redis, "name", visits)
        heavy.cancel()
        assert await light


async def test_each_claim_is_judged_by_its_own_limit(redis):
    old, new = (AsyncRedisSemaphore(redis, "name", limit=limit) for limit in (1, 3))
    assert await old.try_acquire()
    assert await new.try_acquire()
    assert await old.try_acquire() is None
    assert await new.try_acquire()
    assert await new.try_acquire() is None


@pytest.mark.parametrize(
    "numbers", [{"limit": 2, "weight": 3}, {"limit": 0}, {"limit": True}, {"limit": 1.5}]
)
def test_impossible_numbers_are_refused(server, numbers):
    with pytest.raises((ValueError, TypeError), match="limit"):
        AsyncRedisSemaphore(server.client(), "name", **numbers)


@pytest.mark.parametrize("notify", [True, False])
async def test_queued_readers_enter_together_and_never_starve_a_writer(redis, notify):
    lock, readers, order = AsyncRedisRWLock(RedisStore(redis, notify=notify), "name"), 250, []
    all_inside = asyncio.Barrier(readers)

    async def read():
        async with lock.read():
            await all_inside.wait()

    async with lock.write():
        tasks = [asyncio.create_task(read()) for _ in range(readers)]
        await queued(redis, "name", readers)
        later = [visit(lock.write(), order, "writer"), visit(lock.read(), order, "reader")]
        tasks += await line_up(redis, "name", later, readers)
    await asyncio.wait_for(asyncio.gather(*tasks), 9)  # sooner than any ticket's own renewal
    assert order == ["writer", "reader"]


async def test_one_dead_reader_expires_alone_and_readers_exclude_set_nx(redis):
    lock = AsyncRedisRWLock(redis, "name")
    async with lock.read() as live:
        assert not await redis.set("name", "locked", nx=True)
        dead = await lock.read(ttl=0.2, renew=False).acquire()
        await dead.wait_lost()
        await asyncio.sleep(0.1)
        await live.extend()
        assert not await redis.set("name", "locked", nx=True)
    assert await redis.set("name", "locked", nx=True)


@pytest.mark.parametrize("reentrant", [False, True])
async def test_upgrading_raises_at_once(redis, reentrant):
    lock = AsyncRedisRWLock(redis, "name", reentrant=reentrant)
    async with lock.read():
        with pytest.raises(RuntimeError, match="upgraded"):
            await visit(lock.write())


async def test_a_nested_read_does_not_queue_behind_a_writer(redis):
    lock = AsyncRedisRWLock(redis, "name", wait=5)
    async with lock.read():
        (writer,) = await line_up(redis, "name", [visit(lock.write())])
        await visit(lock.read())
        assert not writer.done()
    await writer


async def test_permits_nest_until_they_could_only_deadlock(redis):
    semaphore = AsyncRedisSemaphore(redis, "name", limit=2)
    async with semaphore, semaphore:
        with pytest.raises(RuntimeError, match="itself"):
            await visit(semaphore)


async def test_transfers_in_both_directions_never_stall(cluster):
    async def transfer(client, names):
        for _ in range(20):
            async with AsyncRedisMultiLock(client, names, wait=10) as lease:
                assert set(lease.fences) == set(names)

    pairs = ["ab", "ba", "aa", "bc", "ca"]
    await asyncio.gather(*(transfer(cluster.client(), list(pair)) for pair in pairs))
    assert cluster.keys() == []


async def test_a_multi_lock_takes_all_or_none(redis, server):
    async with AsyncRedisLock(server.client(), "c"):
        with pytest.raises(LockBusyError) as busy:
            await visit(AsyncRedisMultiLock(redis, iter("abc"), wait=0.1))
        assert busy.value.name == "c"
        assert server.keys() == [b"c"]


async def test_a_multi_lock_asks_for_every_name_before_any_reply(redis):
    store = RedisStore(redis)
    taking = asyncio.create_task(AsyncRedisMultiLock(store, list("abcdefghijkl")).acquire())
    await asyncio.sleep(0)
    asking = [ticket.asking for ticket in store.backend.session().tickets.values()]
    await (await taking).release()
    assert asking == [True] * 12


async def test_losing_one_name_loses_the_lease(redis, server):
    with pytest.raises(LockLostError) as lost:
        async with AsyncRedisMultiLock(redis, ["a", "b"], ttl=0.6):
            server.admin.delete("b")
            await asyncio.sleep(60)
    assert lost.value.name == "b"
    assert server.keys() == []


async def test_a_name_lost_while_waiting_for_the_next_is_taken_again(redis, server):
    async def transfer():
        async with AsyncRedisMultiLock(redis, ["a", "b"], ttl=0.6):
            return server.admin.exists("a", "b")

    async with AsyncRedisLock(server.client(), "b"):
        (task,) = await line_up(redis, "b", [transfer()])
        server.admin.delete("a")
        await asyncio.sleep(0.4)
    assert await task == 2


@pytest.mark.parametrize("names", ["ab", b"ab", [], itertools.repeat("a")])
def test_a_multi_lock_needs_a_list_of_names(server, names):
    with pytest.raises((TypeError, ValueError), match="names"):
        AsyncRedisMultiLock(server.client(), names)


async def test_nesting_costs_no_round_trip_and_a_child_task_waits(redis, server):
    def lock():
        return AsyncRedisLock(redis, "name", reentrant=True)

    async with lock():
        with server.frozen():
            await visit(lock())
        (child,) = await line_up(redis, "name", [visit(lock())])
    await child


async def test_a_loss_inside_a_nested_hold_ends_both(redis, server):
    lock = AsyncRedisLock(redis, "name", reentrant=True, ttl=0.6)
    with pytest.raises(LockLostError):
        async with lock, lock:
            server.admin.delete("name")
            await asyncio.sleep(60)
    assert asyncio.current_task().cancelling() == 0
