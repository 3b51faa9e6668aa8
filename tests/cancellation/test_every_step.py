"""Cancel at each turn of the loop from entry to exit, in every way there is."""

import asyncio
import itertools

import anyio
import pytest

from aiolock import AsyncRedisLock, AsyncRedisMultiLock, LockBusyError
from tests.support.servers import wait_for
from tests.support.waiting import line_up, until, visit


async def once(work, steps):
    task = asyncio.create_task(work)
    for _ in range(steps):
        await asyncio.sleep(0)
    finished = not task.cancel()
    await asyncio.wait([task])
    assert finished or task.cancelled()
    return finished


async def repeatedly(work, steps):
    task = asyncio.create_task(work)
    for _ in range(steps):
        await asyncio.sleep(0)
    finished = task.done()
    while task.cancel():
        await asyncio.sleep(0)
    assert finished or task.cancelled()
    return finished


async def by_scope(work, steps):
    finished = False

    async def run():
        nonlocal finished
        await work
        finished = True

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        for _ in range(steps):
            await asyncio.sleep(0)
        group.cancel_scope.cancel()
    return finished


@pytest.mark.parametrize("cancel", [once, repeatedly, by_scope])
@pytest.mark.parametrize("case", ["free", "contended", "not connected", "multi", "min_hold"])
async def test_nothing_is_left(server, redis, cancel, case):
    finishes = 0
    for steps in itertools.count(1):
        client = server.client() if case == "not connected" else redis
        names = ["name", "other"] if case == "multi" else ["name"]
        entered = []
        lock = AsyncRedisMultiLock(client, names, min_hold=30 * (case == "min_hold"))
        rivals = []
        if case == "contended":
            rivals = [asyncio.create_task(visit(AsyncRedisLock(redis, "name"))) for _ in range(2)]
        finishes += await cancel(visit(lock, entered), steps)
        await asyncio.gather(*rivals)
        if entered and case == "min_hold":
            await until(
                lambda: any(
                    b"ending" in e
                    for k in server.admin.keys("name~*")
                    for e in server.admin.zrange(k, 0, -1)
                )
            )
            server.admin.flushall()
        await lock.locked()  # its reply comes after every request that was sent before
        assert server.keys() == [], f"cancelled after {steps} steps"
        if finishes == 5:
            break


@pytest.mark.parametrize("steps", range(8))
async def test_a_grant_that_arrives_with_the_cancel_passes_on(server, redis, steps):
    holder = await AsyncRedisLock(server.client(), "name").acquire()
    visits = [visit(AsyncRedisLock(redis, "name"), hold=hold) for hold in (60, 0)]
    cancelled, next_one = await line_up(redis, "name", visits)
    await until(lambda: server.admin.pubsub_channels())
    releasing = asyncio.create_task(holder.release())
    await asyncio.sleep(0)
    wait_for(lambda: server.calls("publish"))  # the grant is in the socket, unread
    for _ in range(steps):
        await asyncio.sleep(0)
    cancelled.cancel()
    assert await asyncio.wait_for(next_one, 10) > holder.fence
    await releasing
    assert server.keys() == []


async def test_a_grant_that_arrives_with_the_deadline_is_used_or_given_back(server, redis):
    elsewhere, outcomes = server.client(), set()
    for tenths_of_a_millisecond in range(0, 300, 5):
        holder = await AsyncRedisLock(elsewhere, "name").acquire()
        waiter = asyncio.create_task(visit(AsyncRedisLock(redis, "name", wait=0.015)))
        await asyncio.sleep(tenths_of_a_millisecond / 10_000)
        await holder.release()
        try:
            outcomes.add(await waiter > holder.fence)
        except LockBusyError:
            outcomes.add("busy")
        assert server.keys() == []
    assert outcomes == {True, "busy"}
