"""A brief hold leaves by a short cut, which must give way wherever there is more to do."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from aiolock import AsyncRedisLock, LockLostError, LossReason
from tests.support.waiting import visit


async def test_an_inner_block_of_another_lock_object_leaves_the_name_held(redis, server):
    await visit(AsyncRedisLock(redis, "name"))
    async with AsyncRedisLock(redis, "name") as outer:
        async with AsyncRedisLock(redis, "name", reentrant=True):
            pass
        assert outer.valid
        assert server.keys()
    assert server.keys() == []


async def test_the_exit_wakes_a_task_that_waits_for_the_lease_to_end(redis):
    await visit(AsyncRedisLock(redis, "name"))
    async with AsyncRedisLock(redis, "name") as lease:
        watcher = asyncio.create_task(lease.wait_lost())
        await asyncio.sleep(0)
    assert await asyncio.wait_for(watcher, 5) is LossReason.RELEASED


def test_a_block_can_be_left_on_a_new_loop_once_its_own_has_closed(server):
    @contextlib.asynccontextmanager
    async def holding():
        await visit(lock)
        async with lock:
            yield

    lock, block = AsyncRedisLock(server.client(), "name"), holding()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(block.__aenter__())
        loop.call_soon(lambda: lock._backend.session().close())
        loop.run_until_complete(asyncio.sleep(0.001))
    assert server.admin.exists("name")
    asyncio.run(asyncio.wait_for(block.__aexit__(None, None, None), 5))
    assert not server.admin.exists("name")


async def test_a_loss_that_the_exit_finds_keeps_no_frame_alive(redis, server):
    async def block():
        local = asyncio.Event()
        kept.append(weakref.ref(local))
        async with AsyncRedisLock(redis, "name") as lease:
            kept.append(lease)
            server.admin.delete("name")

    kept = []
    await visit(AsyncRedisLock(redis, "name"))
    with pytest.raises(LockLostError):
        await block()
    await asyncio.sleep(0)
    gc.collect()
    assert kept[0]() is None


async def test_a_loss_that_the_exit_finds_names_the_error_being_handled(redis, server):
    async def compensate():
        try:
            raise ValueError("inner")
        except ValueError:
            async with AsyncRedisLock(redis, "name"):
                server.admin.delete("name")

    await visit(AsyncRedisLock(redis, "name"))
    try:
        raise KeyError("outer")
    except KeyError:
        with pytest.raises(LockLostError) as lost:
            await compensate()
    assert type(lost.value.__context__) is ValueError
