import asyncio
import time

import pytest

from aiolock import LockBusyError, LockLostError, adopt
from tests.support.waiting import line_up, queued, until, visit


async def test_a_holder_excludes_a_rival_until_it_leaves(lock, rival):
    assert not await lock().locked()
    async with lock() as lease:
        assert lease.valid
        assert lease.name == "name"
        assert await lock().locked()
        assert await rival().try_acquire() is None
    assert not lease.valid
    assert lease.remaining == 0
    assert await visit(rival(wait=0)) > lease.fence


async def test_a_busy_name_is_refused_at_the_deadline_and_the_place_is_given_up(
    lock, rival, backend
):
    async with rival():
        assert await lock().try_acquire() is None
        with pytest.raises(LockBusyError) as busy:
            await visit(lock(wait=0.05))
        assert busy.value.name == "name"
        assert not (await backend.store.inspect("name")).waiters
    assert backend.keys() == []


async def test_waiters_are_served_in_order_with_rising_fences(lock, rival, backend):
    order = []
    async with rival():
        visits = (visit((rival if n % 2 else lock)(), order, n) for n in range(7))
        tasks = await line_up(backend.store, "name", visits)
    fences = await asyncio.gather(*tasks)
    assert order == list(range(7))
    assert fences == sorted(set(fences))
    assert backend.keys() == []


async def test_no_update_is_lost_under_contention(lock, rival):
    balance = 0

    async def deposit(lock):
        nonlocal balance
        for _ in range(10):
            async with lock:
                before = balance
                await asyncio.sleep(0)
                balance = before + 1

    await asyncio.gather(deposit(lock()), deposit(rival()), deposit(rival()))
    assert balance == 30


async def test_the_blocks_own_error_comes_through_and_frees_the_name(lock, backend):
    with pytest.raises(ZeroDivisionError):
        async with lock():
            raise ZeroDivisionError
    assert backend.keys() == []


async def test_a_waiter_outlasts_its_own_ttl(lock, rival, backend):
    order = []
    async with rival():
        visits = [visit(lock(ttl=0.6), order, "short"), visit(rival(), order, "long")]
        tasks = await line_up(backend.store, "name", visits)
        await asyncio.sleep(1)
    await asyncio.gather(*tasks)
    assert order == ["short", "long"]


async def test_min_hold_keeps_the_name_after_an_early_exit(lock, rival, backend):
    start = time.monotonic()
    await visit(lock(min_hold=1))
    assert await rival().try_acquire() is None
    await visit(rival())
    assert time.monotonic() - start >= 0.999  # Redis counts in milliseconds
    await until(lambda: backend.keys() == [])


async def test_a_reentrant_hold_lasts_until_the_outermost_exit(lock, rival):
    async with lock(reentrant=True) as outer:
        async with lock(reentrant=True) as inner:
            assert inner.fence == outer.fence
        assert outer.valid
        assert not inner.valid
        assert await rival().try_acquire() is None
    assert not await rival().locked()


async def test_a_detached_lock_is_adopted_once_with_no_gap(lock, rival, backend):
    async with lock() as lease:
        (waiter,) = await line_up(backend.store, "name", [visit(rival())])
        ticket = await lease.detach(ttl=10)
        assert not lease.valid
    await queued(backend.store, "name", 1)
    async with adopt(backend.elsewhere, ticket) as adopted:
        assert adopted.fences == lease.fences
        with pytest.raises(LockLostError):
            await visit(adopt(backend.store, ticket))
        assert adopted.valid
        assert not waiter.done()
    assert await waiter > lease.fence
