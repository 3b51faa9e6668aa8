"""Faults between a client and its server. Time bounds here are the promised ones."""

import asyncio
import contextlib
import time

import pytest
from redis import exceptions
from redis.asyncio import Redis

from aiolock import AsyncRedisLock, LockLostError, LockUnavailableError, RedisStore, adopt
from tests.support.waiting import line_up, until, visit


@pytest.fixture(params=["Redis()", "from_url()"])  # only the first resends by itself
def shaky(request, proxy):
    return proxy.client() if request.param == "Redis()" else Redis.from_url(proxy.url)


@pytest.mark.parametrize("verb", [b"wait", b"try", b"renew", b"release"])
async def test_a_lost_reply_is_resent(shaky, redis, proxy, server, verb):
    trap = proxy.lose_reply(verb)
    async with AsyncRedisLock(shaky, "name", ttl=1.5, wait=0 if verb == b"try" else 1) as lease:
        if verb == b"renew":
            await asyncio.sleep(1.5)
        assert lease.valid
    assert trap.answered.is_set()
    assert await visit(AsyncRedisLock(redis, "name", wait=0))
    await until(lambda: server.keys() == [])


async def test_lost_replies_to_detach_and_adopt_are_resent(proxy):
    client = proxy.client()
    lease = await AsyncRedisLock(client, "name").acquire()
    detaching = proxy.lose_reply(
        b"adopt " + next(iter(RedisStore(client).backend.session().tickets))
    )
    ticket = await lease.detach()
    assert detaching.answered.is_set()
    assert await visit(adopt(client, ticket)) == lease.fence


async def test_an_acquire_that_arrives_after_its_release_takes_nothing(shaky, redis, proxy):
    trap = proxy.withhold(b"wait")
    await visit(AsyncRedisLock(shaky, "name"))
    trap.deliver()
    assert not await AsyncRedisLock(redis, "name").locked()


async def test_a_try_that_arrives_after_it_was_refused_takes_nothing(redis, proxy):
    async with AsyncRedisLock(redis, "name"):
        trap = proxy.withhold(b"try")
        assert await AsyncRedisLock(proxy.client(), "name").try_acquire() is None
    trap.deliver()
    assert not await AsyncRedisLock(redis, "name").locked()


async def test_a_release_that_arrives_late_spares_the_next_holder(shaky, proxy):
    trap = proxy.withhold(b"release")
    await visit(AsyncRedisLock(shaky, "name"))
    async with AsyncRedisLock(shaky, "name") as lease:
        trap.deliver()
        await lease.extend()


@pytest.mark.parametrize("fault", ["reset", "outage", "black_hole", "silence"])
async def test_a_short_fault_keeps_the_lock_and_the_places(redis, proxy, fault):
    order = []
    async with AsyncRedisLock(proxy.client(), "name", ttl=4) as lease:
        visits = (visit(AsyncRedisLock(proxy.client(), "name", ttl=4), order, n) for n in range(4))
        tasks = await line_up(redis, "name", visits)
        if fault in ("reset", "silence"):
            getattr(proxy, fault)()
            await asyncio.sleep(4 if fault == "silence" else 0)
        else:
            with getattr(proxy, fault)():
                await asyncio.sleep(2)
        assert lease.valid
    await asyncio.gather(*tasks)
    assert order == [0, 1, 2, 3]


@pytest.mark.parametrize("socket_timeout", [None, 60])
async def test_in_a_black_hole_the_block_ends_before_a_rival_enters(
    redis, proxy, socket_timeout, caplog
):
    events = []
    lock = AsyncRedisLock(proxy.client(socket_timeout=socket_timeout), "name", ttl=1.5)
    with contextlib.ExitStack() as faults:
        with pytest.raises(LockLostError, match="not renewed"):
            async with lock:
                faults.enter_context(proxy.black_hole())
                rival = asyncio.create_task(visit(AsyncRedisLock(redis, "name"), events, "rival"))
                try:
                    await asyncio.sleep(60)
                finally:
                    await asyncio.sleep(0.01)
        events.append("out")
        await rival
    assert events == ["out", "rival"]
    assert "Redis was slow or unreachable" in caplog.text


@pytest.mark.parametrize("held_for", [0, 0.25])  # A brief hold has a shorter way out.
async def test_a_black_hole_at_exit_returns_and_releases_later(proxy, redis, caplog, held_for):
    with contextlib.ExitStack() as faults:
        async with AsyncRedisLock(proxy.client(), "name"):
            await asyncio.sleep(held_for)
            faults.enter_context(proxy.black_hole())
            start = time.monotonic()
        assert time.monotonic() - start < 3
        assert "not released yet" in caplog.text
    assert await visit(AsyncRedisLock(redis, "name", wait=10))


@pytest.mark.parametrize("wait", [0, 0.5])
async def test_a_server_that_is_down_is_unavailable(redis, server, wait):
    server.kill()
    start = time.monotonic()
    with pytest.raises(LockUnavailableError) as error:
        await AsyncRedisLock(redis, "name").try_acquire(wait)
    assert time.monotonic() - start < (wait or 1) + 0.5
    assert isinstance(error.value.__cause__, exceptions.ConnectionError)
    with pytest.raises(LockUnavailableError):
        await AsyncRedisLock(redis, "name").locked()


async def test_a_stalled_server_is_unavailable_and_leaves_no_orphan(redis, server):
    lock = AsyncRedisLock(redis, "name", wait=1.5)
    await visit(lock)
    with server.frozen():
        start = time.monotonic()
        with pytest.raises(LockUnavailableError):
            await visit(lock)
        assert time.monotonic() - start < 2
    assert await visit(AsyncRedisLock(server.client(), "name", wait=10))


async def test_a_stall_just_before_the_deadline_is_not_reported_as_busy(redis, server):
    await AsyncRedisLock(server.client(), "name").acquire()
    (waiter,) = await line_up(redis, "name", [visit(AsyncRedisLock(redis, "name", wait=0.5))])
    with server.frozen(), pytest.raises(LockUnavailableError):
        await waiter


@pytest.mark.parametrize("fault", ["killed", "black-holed"])
async def test_nobody_notices_a_failed_subscriber(redis, server, proxy, fault, caplog):
    order = []
    async with AsyncRedisLock(redis, "name"):
        visits = (
            visit(AsyncRedisLock(proxy.client(), "name", wait=10), order, n) for n in range(3)
        )
        tasks = await line_up(redis, "name", visits)
        await until(lambda: len(server.admin.pubsub_channels()) >= 3)
        if fault == "killed":
            server.admin.client_kill_filter(_type="pubsub")
        else:
            proxy.silence(subscribers_only=True)
    await asyncio.gather(*tasks)
    assert order == [0, 1, 2]
    assert not caplog.records


async def test_a_connection_attempt_that_hangs_delays_no_other(proxy):
    with proxy.black_hole():
        task = asyncio.create_task(visit(AsyncRedisLock(proxy.client(), "name", wait=6)))
        await asyncio.sleep(3)
        proxy.silence()
    assert await asyncio.wait_for(task, 1.7)  # a fresh attempt starts every second
