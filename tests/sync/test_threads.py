"""What is particular to sync locks: the thread as owner, and a loss that cancels nothing."""

import asyncio
import contextlib
import contextvars
import gc
import threading
import time
from concurrent import futures
from functools import partial

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import aiolock
from aiolock import LockBusyError, LockLostError, LockUnavailableError, otel, sync
from aiolock._engine.live_ticket import LiveTicket
from aiolock._engine.loop_thread import loop_thread
from aiolock.sync import RedisLock
from aiolock.testing import FakeStore
from tests.support.servers import wait_for


def is_free(store, name="name"):
    lease = RedisLock(store, name).try_acquire()
    return bool(lease) and lease.release() is None


def test_threads_that_share_a_lock_object_lose_no_update(store, pool):
    lock, balance = RedisLock(store, "name", reentrant=True), [0]

    def deposit(_):
        with lock, lock:
            before = balance[0]
            time.sleep(0)
            balance[0] = before + 1

    list(pool.map(deposit, range(300)))
    assert balance == [300]


def test_a_thread_refuses_to_wait_for_itself_and_another_is_told_who_holds(store, pool):
    with RedisLock(store, "name"):
        with pytest.raises(RuntimeError, match="this thread already holds"):
            with RedisLock(store, "name"):
                pass
        with pytest.raises(LockBusyError, match="a thread of this process holds it: 'MainThread'"):
            pool.submit(RedisLock(store, "name", reentrant=True).acquire, 0).result()


def test_release_is_for_the_thread_that_acquired_and_a_lease_is_for_any(store, pool):
    lock = RedisLock(store, "name", reentrant=True)
    outer, inner = lock.acquire(), lock.acquire()
    with pytest.raises(RuntimeError, match="this thread has not acquired"):
        pool.submit(lock.release).result()
    lock.release()
    assert (outer.valid, inner.valid) == (True, False)
    pool.submit(outer.release).result()
    outer.release()
    assert is_free(store)


def test_a_lease_is_renewed_after_its_thread_ends_only_while_it_is_referred_to(store):
    leases = []

    def acquire():
        RedisLock(store, "dropped", ttl=0.6).acquire()
        leases.append(RedisLock(store, "kept", ttl=0.6).acquire())

    thread = threading.Thread(target=acquire)
    thread.start()
    thread.join()
    RedisLock(store, "mine", ttl=0.6).acquire()
    wait_for(lambda: is_free(store, "dropped"))
    time.sleep(0.6)
    assert leases[0].valid
    assert not is_free(store, "mine")
    leases[0].release()


def test_it_is_renewed_while_the_thread_computes(store):
    with RedisLock(store, "name", ttl=1) as lease:
        end = time.monotonic() + 1.3
        while time.monotonic() < end:
            lease.check()


def test_a_loss_stops_nothing_and_max_hold_frees_the_name_all_the_same(store, pool):
    with pytest.raises(LockLostError, match="max_hold"):
        with RedisLock(store, "name", ttl=1, max_hold=0.1) as lease:
            successor = pool.submit(RedisLock(store, "name").acquire).result()
            assert not lease.valid
            assert lease.wait_lost() == "max_hold"
    successor.extend()
    successor.release()


def test_the_blocks_own_error_wins_over_a_loss(store, server):
    with pytest.raises(ZeroDivisionError):
        with RedisLock(store, "name"):
            server.admin.delete("name")
            raise ZeroDivisionError


def test_with_on_a_lease_releases_it_and_reports_a_loss(store, server):
    with RedisLock(store, "name").try_acquire() as lease:
        assert lease.valid
    assert server.keys() == []
    with pytest.raises(LockLostError, match="released"), lease:
        pytest.fail("the block ran without the lock")
    with pytest.raises(LockLostError, match="no longer has it"):
        with RedisLock(store, "name").acquire():
            server.admin.delete("name")


def test_a_lease_belongs_to_the_thread_whose_block_it_covers(store, pool):
    lock = RedisLock(store, "name", reentrant=True, wait=0)
    with pool.submit(lock.acquire).result() as lease, lock:
        assert pool.submit(lock.try_acquire).result() is None
        with pytest.raises(RuntimeError, match="already in a `with` block"), lease:
            pass
        assert lease.valid


def test_of_two_threads_that_enter_a_lease_together_one_is_refused(store, pool):
    lease, home = RedisLock(store, "name").acquire(), loop_thread()
    stalled, go, leave = threading.Event(), threading.Event(), threading.Event()

    def enter():
        with lease:
            leave.wait(5)
            return lease.valid

    home.loop.call_soon_threadsafe(lambda: (stalled.set(), go.wait(20)))
    stalled.wait(20)
    entries = [pool.submit(enter) for _ in range(2)]
    wait_for(lambda: sum(job.work.__class__ is partial for job in home._inbox.copy()) == 2)
    go.set()
    (refused,), (inside,) = futures.wait(entries, return_when=futures.FIRST_COMPLETED)
    leave.set()
    assert "already in a `with` block" in str(refused.exception())
    assert inside.result()


def test_the_calls_of_the_other_kinds(store, server):
    both = sync.RedisRWLock(store, "name")
    with both.write() as lease:
        lease.downgrade()
        with both.read(wait=0):
            assert both.locked()
    permits = sync.RedisSemaphore(store, "name", limit=3)
    gpus = sync.RedisAnyLock(store, ["a", "b"])
    with contextlib.ExitStack() as stack:
        leases = [stack.enter_context(lock) for lock in (permits, permits, gpus, gpus)]
        assert permits.available() == 1
        assert {leases[2].name, leases[3].name} == {"a", "b"}
        assert gpus.locked()
    with sync.adopt(store, (first := permits.acquire()).detach()) as adopted:
        assert adopted.fence == first.fence
    wait_for(lambda: not server.admin.exists("name", "a", "b"))


def test_each_generator_frees_its_own_lease_from_whichever_thread(store, pool):
    permits = sync.RedisSemaphore(store, "name", limit=2)

    def stream():
        with permits as lease:
            yield lease

    first, second = stream(), stream()
    leases = next(first), next(second)
    pool.submit(first.close).result()
    assert [lease.valid for lease in leases] == [False, True]
    second.close()


def test_a_pools_next_call_does_not_own_what_a_paused_generator_holds(store):
    """FastAPI enters a sync dependency on a pooled thread, in a copy of the request's context."""
    lock = RedisLock(store, "name", reentrant=True, wait=0)

    @contextlib.contextmanager
    def dependency():
        with lock:
            yield

    with dependency(), dependency(), lock:
        pass
    request = dependency()
    contextvars.copy_context().run(request.__enter__)
    with pytest.raises(LockBusyError):
        contextvars.copy_context().run(dependency().__enter__)
    request.__exit__(None, None, None)


async def test_blocking_an_event_loop_is_refused_but_a_generator_may_be_collected_on_one(store):
    lock = RedisLock(store, "name")
    for blocking in (lock.acquire, lock.locked, lock.release, lock.__enter__):
        with pytest.raises(RuntimeError, match="would block the event loop"):
            blocking()

    def stream():
        with lock:
            yield

    streams = [stream()]
    await asyncio.to_thread(next, streams[0])
    streams.pop().close()
    gc.collect()
    async with aiolock.AsyncRedisLock(store, "name", wait=10):
        pass


def test_with_on_an_async_lock_names_the_sync_one(store):
    for lock, twin in [
        (aiolock.AsyncRedisLock(store, "name"), "RedisLock"),
        (aiolock.AsyncRedisSemaphore(store, "name", limit=2), "RedisSemaphore"),
        (aiolock.AsyncRedisRWLock(store, "name").read(), "RedisRWLock"),
    ]:
        with pytest.raises(TypeError, match=f"aiolock.sync.{twin}$"), lock:
            pass


async def test_the_wrong_with_on_a_lease_or_a_sync_lock_names_the_right_one(store):
    async with aiolock.AsyncRedisLock(store, "name") as lease:
        with pytest.raises(TypeError, match=r"needs `async with`.*aiolock\.sync"), lease:
            pass
    with pytest.raises(TypeError, match=r"needs `with`.*aiolock\.AsyncRedisLock"):
        async with RedisLock(store, "name"):
            pass


def test_one_round_trip_each_way(store, server, monkeypatch):
    monkeypatch.setattr(LiveTicket, "check", lambda _: None)  # A patrol may fall inside a hold.
    assert is_free(store)
    before = server.calls("evalsha")
    for _ in range(20):
        with RedisLock(store, "name"):
            pass
    assert server.calls("evalsha") - before == 40


def test_single_flight_creates_once_and_in_a_callers_thread(store, server, pool):
    callers, creators, cache = set(), [], {}

    def create():
        creators.append(threading.get_ident())
        time.sleep(0.05)
        cache["value"] = 42

    def fetch(_):
        callers.add(threading.get_ident())
        return sync.single_flight(store, "name", get=lambda: cache.get("value"), create=create)

    assert list(pool.map(fetch, range(16))) == [42] * 16
    assert len(creators) == 1
    assert creators[0] in callers
    assert server.keys() == []


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, StopIteration])
def test_single_flight_passes_on_an_error_of_create_and_frees_the_name(store, server, error):
    def create():
        raise error

    with pytest.raises(error):
        sync.single_flight(store, "name", get=lambda: None, create=create)
    assert server.keys() == []


def test_single_flight_belongs_to_the_thread_and_reports_a_loss_once_create_ends(store, server):
    def create():
        with pytest.raises(RuntimeError, match="this thread already holds"):
            RedisLock(store, "name").__enter__()
        time.sleep(0.2)
        finished.append(True)

    finished = []
    with pytest.raises(LockLostError, match="max_hold"):
        sync.single_flight(store, "name", get=lambda: None, create=create, max_hold=0.1)
    assert finished


def test_a_fake_store_serves_sync_locks():
    store = FakeStore()
    with store.held_elsewhere("name"):
        assert not is_free(store)
    with store.unavailable(), pytest.raises(LockUnavailableError):
        RedisLock(store, "name").acquire()
    with pytest.raises(LockLostError), RedisLock(store, "name"):
        asyncio.run(store.lose("name"))


def test_spans_belong_to_the_callers_trace(store):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    span = provider.get_tracer("test").start_as_current_span
    otel.instrument(tracer_provider=provider)
    try:
        with span("view"):
            with RedisLock(store, "name"), span("inside"):
                pass
            with span("after"):
                pass
    finally:
        otel.uninstrument()
    names = {each.context.span_id: each.name for each in spans.get_finished_spans()}
    assert {s.name: names[s.parent.span_id] for s in spans.get_finished_spans() if s.parent} == {
        "aiolock.wait": "view",
        "aiolock.hold": "view",
        "inside": "aiolock.hold",
        "after": "view",
    }
