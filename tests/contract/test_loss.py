import asyncio
import time

import pytest

from aiolock import LockLostError
from tests.contract.conftest import ASYNC_BACKENDS
from tests.support.waiting import line_up, visit


async def test_the_watchdog_keeps_the_lock_past_its_ttl(lock, rival):
    async with lock(ttl=0.6) as lease:
        await asyncio.sleep(1)
        assert 0 < lease.remaining < 0.6
        assert await rival().try_acquire() is None


async def test_an_unrenewed_block_is_stopped_and_cleans_up_before_a_rival_enters(
    lock, rival, backend
):
    events = []
    with pytest.raises(LockLostError) as lost:
        async with lock(ttl=1, renew=False) as lease:
            (waiter,) = await line_up(backend.store, "name", [visit(rival(), events, "rival")])
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                events.append("cleaned up")
    assert await waiter > lease.fence
    assert events == ["cleaned up", "rival"]
    assert (lost.value.reason, lost.value.fence) == ("expired", lease.fences[lost.value.name])
    assert asyncio.current_task().cancelling() == 0


async def test_a_deleted_key_is_reported_and_its_next_holder_is_untouched(lock, rival, backend):
    with pytest.raises(LockLostError) as lost:
        async with lock(ttl=0.9):
            backend.delete("name")
            succeeding = asyncio.create_task(rival().acquire())
            await asyncio.Event().wait()
    successor = await succeeding
    assert lost.value.reason == "removed"
    await successor.extend()
    await successor.release()


@pytest.mark.parametrize("held_for", [0, 0.25])  # A brief hold has a shorter way out.
async def test_a_loss_that_only_the_release_finds_is_raised(lock, backend, held_for):
    with pytest.raises(LockLostError, match="no longer has it"):
        async with lock():
            await asyncio.sleep(held_for)
            backend.delete("name")


# A thread that stalls does not stall the loop that renews its lease.
@pytest.mark.parametrize("backend", ASYNC_BACKENDS, indirect=True)
async def test_a_block_that_stalls_the_loop_past_its_lease_raises(lock):
    with pytest.raises(LockLostError, match="not renewed in time"):
        async with lock(ttl=0.3) as lease:
            time.sleep(0.3)
            assert not lease.valid
    await asyncio.sleep(0.01)  # no cancellation is left over


async def test_on_lost_raise_lets_the_block_finish(lock, backend):
    finished = False
    with pytest.raises(LockLostError):
        async with lock(ttl=0.9, on_lost="raise") as lease:
            await backend.elsewhere.revoke("name")
            assert await lease.wait_lost() == "revoked"
            await asyncio.sleep(0.02)
            finished = True
    assert finished


async def test_max_hold_stops_the_block_and_frees_the_name(lock, backend):
    with pytest.raises(LockLostError) as lost:
        async with lock(max_hold=0.1):
            await asyncio.Event().wait()
    assert lost.value.reason == "max_hold"
    assert backend.keys() == []


async def test_a_cancelled_waiter_and_a_cancelled_holder_leave_nothing(lock, rival, backend):
    async with rival():
        visits = [visit(lock(), hold=60), visit(lock(), hold=60)]
        first, second = await line_up(backend.store, "name", visits[:1]) + [
            asyncio.create_task(visits[1])
        ]
        await asyncio.sleep(0)
        second.cancel()
    first.cancel()
    await asyncio.wait([first, second])
    assert first.cancelled()
    assert second.cancelled()
    assert backend.keys() == []
