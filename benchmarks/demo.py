"""`make demo`: lost updates without the lock, none with it, and a killed holder replaced."""

import asyncio
import contextlib
import sys
import time

from redis.asyncio import Redis

from aiolock import AsyncRedisLock
from tests.support import jobs
from tests.support.servers import Server
from tests.support.waiting import queued
from tests.support.workers import Worker, crew, cue

WORKERS, DEPOSITS, TTL = 4, 100, 2
TOTAL = WORKERS * DEPOSITS
BOLD, RED, GREEN = 1, 31, 32


async def deposit(url, with_lock):
    async with Redis.from_url(url) as redis:
        lock = AsyncRedisLock(redis, "lock:balance") if with_lock else contextlib.nullcontext()
        await cue()
        for _ in range(DEPOSITS):
            async with lock:
                balance = int(await redis.get("balance"))
                await asyncio.sleep(0.002)
                await redis.set("balance", balance + 1)
            await redis.incr("deposits")


def paint(text, colour):
    return f"\x1b[{colour}m{text}\x1b[0m" if sys.stdout.isatty() else text


def redraw(line):
    if sys.stdout.isatty():
        print(f"\r\x1b[K{line}", end="", flush=True)


async def race(server, with_lock):
    server.admin.mset({"balance": 0, "deposits": 0})
    async with crew(WORKERS, deposit, server.url, with_lock) as workers:
        finished = asyncio.gather(*(worker.hear() for worker in workers))
        while True:
            over = finished.done()
            balance, deposits = map(int, server.admin.mget("balance", "deposits"))
            bar = "█" * (30 * balance // TOTAL) + "░" * (30 - 30 * balance // TOTAL)
            line = f"   {bar}  deposited {deposits:3}, balance {balance:3}"
            if over:
                break
            redraw(line)
            await asyncio.sleep(0.03)
        await finished
    redraw("")
    lost = deposits - balance
    print(line, paint(f" {lost} lost", RED) if lost else paint(" none lost", GREEN))
    return lost


async def replace(server):
    async with Worker(jobs.hold, server.url, TTL) as first:
        print(f"   process {first.process.pid} holds the lock, fence {await first.hear()}")
        async with Worker(jobs.hold, server.url, TTL) as second:
            await queued(server.client(), "name", 1)
            print(f"   process {second.process.pid} waits its turn")
            await asyncio.sleep(0.7)
            first.process.kill()
            killed = time.monotonic()
            print(paint(f"   process {first.process.pid} is killed with SIGKILL", RED), flush=True)
            fence = await second.hear()
            news = f"   process {second.process.pid} holds the lock, fence {fence}"
            print(paint(f"{news}, {time.monotonic() - killed:.1f} s later", GREEN))


async def main():
    with Server() as server:
        print(f"A throwaway Redis, and {WORKERS} processes that each deposit 1, {DEPOSITS} times.")
        print(paint("\n1. Without a lock", BOLD))
        await race(server, with_lock=False)
        print(paint("\n2. Inside `async with AsyncRedisLock(redis, name)`", BOLD))
        lost = await race(server, with_lock=True)
        print(paint(f"\n3. A holder dies (ttl={TTL})", BOLD))
        await replace(server)
    return lost > 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
