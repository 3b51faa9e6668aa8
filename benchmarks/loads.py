"""What the worker processes do, for any contender. Every loop ends at a deadline."""

import asyncio
import random
import socket
import statistics
from time import monotonic, process_time

from tests.support.servers import HOST
from tests.support.workers import cue

from .contenders import contender

WARM_UP = 0.3


async def cycles(lock, tasks, seconds, warm_up=WARM_UP):
    """Cycles per second of `tasks` tasks, each on a name of its own; and how many ran in all."""
    inside, count = set(), 0

    async def work(name, end):
        nonlocal count
        while monotonic() < end:
            async with lock(name):
                assert name not in inside
                inside.add(name)
                inside.remove(name)
            count += 1

    for length in (warm_up, seconds):
        before, start = count, monotonic()
        await asyncio.gather(*(work(f"lock:{n}", start + length) for n in range(tasks)))
    return (count - before) / (monotonic() - start), count


async def free_locks(who, url, cluster, tasks, seconds):
    async with contender(who, url, cluster) as lock:
        async with lock("lock:first"):
            pass
        return await cycles(lock, tasks, seconds)


async def hot_name(who, url, tasks, hold, between, mixed, seconds):
    """Returns (entered, left, asked) for each hold, and the CPU time that they took.

    A fair lock keeps the order of arrival, so a process's tasks are neighbours unless `mixed`.
    """
    spans = []

    async def work(end):
        if mixed:
            await asyncio.sleep(random.random() * 0.03)
        while (asked := monotonic()) < end:
            async with lock("lock:hot"):
                entered = monotonic()
                if hold:
                    await asyncio.sleep(hold)
                spans.append((entered, monotonic(), asked))
            if between:
                await asyncio.sleep(between)

    async with contender(who, url) as lock:
        async with lock(f"lock:{random.random()}"):
            pass
        await cue()
        cpu, end = process_time(), monotonic() + seconds
        await asyncio.gather(*(work(end) for _ in range(tasks)))
        return spans, process_time() - cpu


async def random_arrivals(who, url, tasks, seconds):
    """The median time to acquire a free lock, when requests overlap by chance."""
    times = []

    async def work(n, end):
        pauses = random.Random(n)
        while monotonic() < end:
            await asyncio.sleep(pauses.expovariate(1 / 0.05))
            asked = monotonic()
            async with lock(f"lock:{n}"):
                times.append(monotonic() - asked)

    async with contender(who, url) as lock:
        for length in (WARM_UP, seconds):
            times.clear()
            await asyncio.gather(*(work(n, monotonic() + length) for n in range(tasks)))
    return statistics.median(times)


async def round_trip(port, seconds, awake=False):
    """The median PING through asyncio with no client library. `awake` keeps the loop turning."""
    loop, times = asyncio.get_running_loop(), []

    class Bare(asyncio.Protocol):
        def data_received(self, data):
            reply.set_result(None)

    transport, _ = await loop.create_connection(Bare, HOST, port, family=socket.AF_INET)
    end = monotonic() + seconds
    while (start := monotonic()) < end:
        reply = loop.create_future()
        transport.write(b"PING\r\n")
        while awake and not reply.done():
            await asyncio.sleep(0)
        await reply
        times.append(monotonic() - start)
    transport.close()
    return statistics.median(times)
