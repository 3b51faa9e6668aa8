"""Run aiolock and its peers in turn, print the table, and write JSON and charts."""

import argparse
import asyncio
import contextlib
import json
import os
import platform
import re
import resource
import shutil
import statistics
import sys
from collections import defaultdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import redis

from tests.support.proxy import Proxy
from tests.support.servers import Cluster, Replicated

from . import loads, races, report, surface
from .contenders import EVERYONE, ON_CLUSTER, OURS, POOL, UNCONTENDED
from .server import redis_server

BY_TASKS = {n: f"free locks, {n:,} task{'s' * (n > 1)}" for n in (1, 8, 64, 1000)}
HOT = "hot name, 1 ms hold, 5 ms between"


def workloads(target, stack):
    """Yields a name, its contenders, and `run(who, seconds)`. Other servers start on demand."""
    url = target.url
    cluster = cache(lambda: stack.enter_context(Cluster(timeout=60_000)).url)
    replicated = cache(lambda: stack.enter_context(Replicated(1)).url)
    far = stack.enter_context(Proxy(target.port, delay=0.0005))

    async def floor(who, seconds):
        ping = partial(races.in_a_process, loads.round_trip, target.port, seconds)
        return {
            "cycles per second": 1 / (2 * await ping(False)),
            "cycles per second, loop kept awake": 1 / (2 * await ping(True)),
        }

    def alone(job, *arguments):
        return lambda who, seconds: races.in_a_process(job, url, *arguments)

    yield "floor: two bare round trips", [OURS], floor
    for tasks, name in BY_TASKS.items():
        yield name, UNCONTENDED, partial(races.free_locks, url=url, tasks=tasks)
    for n in (64, 1000):
        yield (
            f"Cluster, {n:,} tasks",
            ON_CLUSTER,
            lambda *a, n=n: races.free_locks(*a, cluster(), n, True),
        )
        yield (
            f"a replica, {n:,} tasks",
            UNCONTENDED,
            lambda *a, n=n: races.free_locks(*a, replicated(), n),
        )
    hot = partial(races.hot_name, url=url, hold=0.001, between=0.005)
    yield HOT, EVERYONE, hot
    yield "hot name, processes mixed", EVERYONE, partial(hot, mixed=True)
    yield "hot name, 1 ms hold, no pause", EVERYONE, partial(hot, between=0)
    yield "hot name, empty body", EVERYONE, partial(hot, hold=0, between=0)
    yield (
        "1 ms link, free locks",
        UNCONTENDED,
        partial(races.distant_free_locks, near=target, far=far),
    )
    distant = partial(races.distant_hot_name, near=target, far=far, processes=4)
    prompt = [OURS, "redis-py 1 ms", "redis-fifo-lock"]
    yield "1 ms link, hot name", prompt, distant
    yield "1 ms link, hot name, processes mixed", prompt, partial(distant, mixed=True)
    yield "1 ms link, hot name, one process", [OURS], partial(distant, processes=1)
    if shutil.which("wrk"):
        for framework in ("FastAPI", "aiohttp"):
            yield framework, UNCONTENDED, partial(races.web, url=url, framework=framework)
    else:
        print("The web workloads are skipped: they need wrk.", file=sys.stderr)
    yield (
        "primitives",
        [OURS],
        lambda who, seconds: races.in_a_process(surface.primitives, url, seconds),
    )
    for size in (10, 1000, 10_000, 100_000):
        yield f"size: {size:,} on one name", [OURS], alone(surface.crowd, size)
    for kind in ("held locks", "waiters on one name", "waiters on distinct names"):
        for size in (10_000, 100_000):
            yield f"size: {size:,} {kind}", [OURS], alone(surface.at_rest, kind, size)
    for size in (10_000, 1_000_000):
        yield f"size: CLI among {size:,} keys", [OURS], alone(surface.command_line, size)


async def measure(admin, name, contenders, run, options):
    samples = defaultdict(lambda: defaultdict(list))
    rounds = 1 if name.startswith("size:") else options.rounds
    for round_ in range(rounds):
        print(f"{name} ({round_ + 1}/{rounds}):", end="", file=sys.stderr, flush=True)
        first = round_ % len(contenders)  # so that no library always runs first
        for who in contenders[first:] + contenders[:first]:
            print(f" {who},", end="", file=sys.stderr, flush=True)
            admin.flushall()
            for what, value in (await run(who, options.seconds)).items():
                samples[what][who].append(value)
        print(" done", file=sys.stderr)
    return {what: {who: _median(v) for who, v in each.items()} for what, each in samples.items()}


def _median(values):
    if isinstance(values[0], list):
        return [statistics.median(column) for column in zip(*values, strict=True)]
    return statistics.median(values)


async def main(options):
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(redis_server(None if options.local else options.image))
        admin = stack.enter_context(redis.Redis.from_url(target.url))
        machine = {
            "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
            "Python": platform.python_version() + " with uvloop" * options.uvloop,
            "Redis": f"{admin.info()['redis_version']}, {target.where}",
            **{p: version(p) for p in ("redis", "pottery", "coredis", "redis-fifo-lock")},
        }
        results = {
            name: await measure(admin, name, contenders, run, options)
            for name, contenders, run in workloads(target, stack)
            if re.search(options.only, name)
        }
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps({"machine": machine, "results": results}))
    report.charts(results, BY_TASKS, HOT, options.out)
    print("; ".join(f"{key}: {value}" for key, value in machine.items()), end="\n\n")
    print(report.table(results))
    print(f"\nA ratio above 1 is in aiolock's favour. JSON and charts are in {options.out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--image", default="redis:8", help="for testcontainers (default: redis:8)")
    parser.add_argument("--local", action="store_true", help="use redis-server, not a container")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the matching workloads")
    parser.add_argument("--rounds", type=int, default=3, help="figures are their medians")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each run")
    parser.add_argument("--uvloop", action="store_true", help="for every library")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    if arguments.uvloop:
        os.environ["AIOLOCK_UVLOOP"] = "1"
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # peers want a connection for each task
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * POOL, most), most))
    asyncio.run(main(arguments))
