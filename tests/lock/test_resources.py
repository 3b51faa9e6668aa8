"""What many locks cost, and that nothing is left behind."""

import asyncio
import gc
import os
import subprocess
import sys
import tracemalloc
import weakref
from unittest import mock

import pytest

from aiolock import AsyncRedisLock, RedisStore
from aiolock._engine import lifecycle
from aiolock._engine.live_ticket import LiveTicket
from aiolock._model import timing
from aiolock._model.messages import PEEK
from aiolock._model.names import address
from aiolock._redis.call import Call
from tests.support import jobs
from tests.support.waiting import line_up, queued, until, visit
from tests.support.workers import Worker, together

MANY = 10_000


def connections(server):
    return sum("U" not in client["flags"] for client in server.admin.client_list())


async def bytes_each(work):
    gc.collect()
    tracemalloc.start()
    try:
        result = await work
        return result, tracemalloc.get_traced_memory()[0] / MANY
    finally:
        tracemalloc.stop()


async def test_processes_exclude_each_other(server):
    await together(3, jobs.deposit, server.url, 25)
    assert server.admin.get("balance") == b"300"
    fences = server.admin.lrange("fences", 0, -1)
    assert fences == sorted(set(fences))


async def test_many_held_locks(redis, server):
    async def take_all():
        return await asyncio.gather(
            *(AsyncRedisLock(redis, f"n{n}").acquire() for n in range(MANY))
        )

    leases, size = await bytes_each(take_all())
    await until(lambda: server.calls("pexpire") >= MANY)
    assert size < 4096
    assert all(lease.valid for lease in leases)
    assert connections(server) <= 2
    assert len(asyncio.all_tasks()) <= 3
    await asyncio.gather(*(lease.release() for lease in leases))
    assert server.keys() == []


async def test_many_waiters(redis, server):
    async def wait():
        async with lock:
            pass

    async def queue_all():
        tasks = [asyncio.create_task(wait()) for _ in range(MANY)]
        await until(
            lambda: sum(server.admin.zcard(k) for k in server.admin.keys("name~*")) > 2 * MANY
        )
        return tasks

    lock = AsyncRedisLock(redis, "name")
    async with lock:
        tasks, size = await bytes_each(queue_all())
        await queued(redis, "name", MANY)
        assert size < 4096
        assert connections(server) <= 2
        assert len(asyncio.all_tasks()) <= MANY + 3
    await asyncio.gather(*tasks)
    assert server.keys() == []


async def test_one_iterations_requests_share_script_calls(redis, server):
    await asyncio.gather(*(visit(AsyncRedisLock(redis, f"n{n}")) for n in range(320)))
    assert server.calls("evalsha") < 64
    assert server.calls("wait") == 0  # no replica, so nothing to wait for


@pytest.mark.parametrize(("busiest", "batch"), [(20, 16), (48, 24), (500, 32)])
async def test_a_batch_is_half_of_what_was_in_flight_within_limits(redis, busiest, batch):
    def peek(count):
        return [Call(link, PEEK, b"name", b"queue", b"", b"").reply for _ in range(count)]

    await visit(AsyncRedisLock(redis, "name"))
    link = RedisStore(redis).backend.session().link
    with link.one_call():
        replies = peek(busiest)
    link.beat()
    replies += peek(2 * batch)
    assert [len(flight.calls[0]) for flight in link._up.flights] == [busiest, batch, batch]
    await asyncio.gather(*replies)
    assert link._up.in_flight == 0


async def test_short_lived_clients_leak_no_sockets(server):
    await visit(AsyncRedisLock(server.client(), "name"))
    descriptors = len(os.listdir("/dev/fd"))
    for _ in range(1000):
        async with server.client() as client:
            await visit(AsyncRedisLock(client, "name"))
        assert len(os.listdir("/dev/fd")) < descriptors + 16
    del client
    gc.collect()
    await until(lambda: connections(server) == 0)
    assert lifecycle._sessions[asyncio.get_running_loop()] == {}


def test_a_store_does_not_keep_a_finished_loop_alive(server):
    async def use():
        await visit(AsyncRedisLock(store, "name"))
        return weakref.ref(asyncio.get_running_loop())

    store = RedisStore(server.client())
    loop = asyncio.run(use())
    gc.collect()
    assert loop() is None


async def test_a_program_ends_with_no_warning_and_no_lock(server):
    pipe = asyncio.subprocess.PIPE
    async with Worker(jobs.end_abruptly, server.url, flags=["-X", "dev"], stderr=pipe) as worker:
        assert await worker.process.communicate() == (b"2\n", b"")
    assert server.keys() == []


async def stop_asking(link, monkeypatch):
    """Afterwards no poll or check shares a call with a request, not even one that was due."""
    monkeypatch.setattr(LiveTicket, "ask", lambda _: None)
    monkeypatch.setattr(LiveTicket, "check", lambda _: None)
    await until(lambda: link.settled)


async def test_the_loop_sleeps_while_redis_is_slow_to_answer(redis, server):
    lock = AsyncRedisLock(redis, "name")
    await visit(lock)
    selector = asyncio.get_running_loop()._selector
    with server.frozen(), mock.patch.object(selector, "select", wraps=selector.select) as select:
        task = asyncio.create_task(visit(lock))
        await asyncio.sleep(0.5)
    await task
    assert select.call_count < 200  # a loop kept awake would turn tens of thousands of times


async def test_a_claim_that_is_sure_to_queue_shares_the_call_of_the_next_release(
    redis, server, monkeypatch
):
    lock = AsyncRedisLock(redis, "name")
    await visit(lock)
    lease = await lock.acquire()
    (first,) = await line_up(redis, "name", [lock.acquire()])
    link = RedisStore(redis).backend.session().link
    await until(lambda: link.listen(b"name"))
    with monkeypatch.context() as quiet:
        quiet.setattr(timing, "RIDE_ALONG_WITHIN", 60)
        await stop_asking(link, quiet)
        before, second = server.calls("evalsha"), asyncio.create_task(visit(lock))
        await asyncio.sleep(0.05)
        assert server.calls("evalsha") == before
        await lease.release()
        assert server.calls("evalsha") == before + 1
        assert not link._backlog
    await (await first).release()
    assert await second > lease.fence


async def test_a_grant_for_the_same_process_comes_with_the_reply_to_the_release(
    redis, server, monkeypatch
):
    lock = AsyncRedisLock(redis, "name")
    lease = await lock.acquire()
    (waiter,) = await line_up(redis, "name", [lock.acquire()])
    queue = address(b"", "name")[2]
    await until(lambda: any(b" listening " in entry for entry in server.admin.zrange(queue, 0, -1)))
    await stop_asking(RedisStore(redis).backend.session().link, monkeypatch)
    await lease.release()
    async with asyncio.timeout(5), await waiter as heir:
        assert heir.fence > lease.fence
    assert server.calls("publish") == 0


def test_a_client_that_outlives_our_modules_goes_quietly():
    """Servers freeze the heap before they fork, and Python then empties each module at exit."""
    program = """if True:
        import gc, os, sys, aiolock, redis.asyncio
        os.lock = aiolock.AsyncRedisLock(redis.asyncio.Redis(), "name")  # `os` is emptied later.
        sys.modules_kept = list(sys.modules.values())
        gc.freeze()
    """
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b""
