"""Processes that die, freeze, fork or run several loops."""

import asyncio
import contextlib
import signal
import time

import pytest
import uvloop

from aiolock import AsyncRedisLock
from tests.support import jobs
from tests.support.waiting import line_up, overlaps, queued, until, visit
from tests.support.workers import Worker


async def test_a_killed_holder_is_replaced_within_its_ttl(redis, server):
    async with Worker(jobs.hold, server.url, 1) as holder:
        fence = await holder.hear()
        holder.process.kill()
        assert await visit(AsyncRedisLock(redis, "name", wait=1.5)) > fence


async def test_a_frozen_holder_wakes_to_its_loss_and_spares_its_successor(redis, server):
    async with Worker(jobs.hold, server.url, 1) as holder:
        await holder.hear()
        holder.process.send_signal(signal.SIGSTOP)
        async with AsyncRedisLock(redis, "name") as lease:
            holder.process.send_signal(signal.SIGCONT)
            assert await holder.hear() == "expired"
            await lease.extend()


@pytest.mark.parametrize(
    ("fate", "ttl", "delay"), [(signal.SIGKILL, 30, 2), (signal.SIGSTOP, 2, 2.5)]
)
async def test_any_number_of_dead_waiters_cost_one_delay(redis, server, fate, ttl, delay):
    async with contextlib.AsyncExitStack() as stack:
        holder = await AsyncRedisLock(redis, "name").acquire()
        dead, live = [], []
        for n in range(3):  # dead and live in turn
            dead.append(await stack.enter_async_context(Worker(jobs.hold, server.url, ttl, 0)))
            await queued(redis, "name", 2 * n + 1)
            live += await line_up(redis, "name", [visit(AsyncRedisLock(redis, "name"))], 2 * n + 1)
        await asyncio.sleep(0.2)  # for the last to subscribe and say so
        for worker in dead:
            worker.process.send_signal(fate)
        await until(lambda: fate == signal.SIGSTOP or len(server.admin.pubsub_channels()) == 1)
        await holder.release()
        await asyncio.wait_for(asyncio.gather(*live), delay)

        if fate == signal.SIGSTOP:  # each has a stale grant in its socket, or has expired
            async with AsyncRedisLock(redis, "name") as lease:
                for worker in dead:
                    worker.process.send_signal(signal.SIGCONT)
                await queued(redis, "name", 3)
                await lease.extend()
            for worker in dead:
                assert await worker.hear() > lease.fence


async def test_the_wall_clock_does_not_matter(redis, monkeypatch):
    real = time.time
    async with AsyncRedisLock(redis, "name", ttl=0.6) as lease:
        for hours in (1, -1):
            monkeypatch.setattr(time, "time", lambda hours=hours: real() + 3600 * hours)
            await asyncio.sleep(0.4)
    assert await visit(AsyncRedisLock(redis, "name")) > lease.fence


async def test_a_forked_child_neither_has_nor_frees_its_parents_lock(server):
    async with Worker(jobs.fork_while_holding, server.url) as parent:
        assert await parent.hear() == {"valid": False, "busy": True}
        assert await parent.hear() == "kept"


async def test_one_lock_object_on_several_threads_and_loops(server):
    lock, spans = AsyncRedisLock(server.client(), "name"), []

    async def work():
        for _ in range(20):
            async with lock:
                start = time.monotonic()
                await asyncio.sleep(0.001)
                spans.append((start, time.monotonic()))

    await asyncio.gather(*(asyncio.to_thread(run, work()) for run in (asyncio.run, uvloop.run) * 2))
    assert len(spans) == 80
    assert not overlaps(spans)
    assert server.keys() == []


async def test_a_lease_can_be_released_from_another_loop(server):
    lock = AsyncRedisLock(server.client(), "name")
    of_a_running_loop = await lock.acquire()
    await asyncio.to_thread(asyncio.run, of_a_running_loop.release())
    of_an_ended_loop = await asyncio.to_thread(lambda: asyncio.run(lock.acquire(wait=0)))
    await of_an_ended_loop.release()
    assert not await lock.locked()
