"""Workloads that every library runs. Each returns {measure: value} for one run of one of them."""

import itertools
import re
import statistics
import subprocess

import redis

from tests.support.waiting import overlaps
from tests.support.web import WebServer
from tests.support.workers import Worker, together

from . import loads


async def in_a_process(job, *arguments):
    async with Worker(job, *arguments) as worker:
        return await worker.hear()


def server_cpu(url):
    with redis.Redis.from_url(url) as client:
        info = client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


async def free_locks(who, seconds, url, tasks, cluster=False):
    before = server_cpu(url)
    rate, count = await in_a_process(loads.free_locks, who, url, cluster, tasks, seconds)
    cpu = {} if cluster else {"Redis CPU per cycle, µs": (server_cpu(url) - before) / count * 1e6}
    return {"cycles per second": rate} | cpu


async def hot_name(who, seconds, url, hold, between, processes=4, mixed=False):
    before = server_cpu(url)
    results = await together(processes, loads.hot_name, who, url, 8, hold, between, mixed, seconds)
    spans = sorted(span for spans, _ in results for span in spans)
    assert not overlaps(spans), f"{who} had two holders at once"
    waits = sorted(entered - asked for entered, _, asked in spans)
    # Only while all tasks compete: afterwards a polling lock idles as its last waiters drain.
    end = min(asked for _, _, asked in spans) + seconds
    steady = [span for span in spans if span[0] < end]
    idle = statistics.fmean(b[0] - a[1] for a, b in itertools.pairwise(steady))
    elapsed = steady[-1][1] - steady[0][0]
    return {
        "holds per second": len(steady) / elapsed,
        "lock busy, %": 100 * sum(left - entered for entered, left, _ in steady) / elapsed,
        "idle between holders, µs": idle * 1e6,
        "p99 wait, ms": waits[len(waits) * 99 // 100] * 1e3,
        "longest wait, ms": waits[-1] * 1e3,
        "client CPU per hold, µs": sum(cpu for _, cpu in results) / len(spans) * 1e6,
        "Redis CPU per hold, µs": (server_cpu(url) - before) / len(spans) * 1e6,
        "waits": [waits[len(waits) * n // 1000] * 1e3 for n in range(1000)],
    }


async def added_round_trips(near, far):
    """Seconds that the delay proxy adds to a round trip."""
    times = [await in_a_process(loads.round_trip, target.port, 0.2) for target in (near, far)]
    return times[1] - times[0]


async def distant_free_locks(who, seconds, near, far):
    times = [
        await in_a_process(loads.random_arrivals, who, t.url, 32, seconds) for t in (near, far)
    ]
    added = (times[1] - times[0]) / await added_round_trips(near, far)
    return {"time to acquire, µs": times[1] * 1e6, "round trips more than on loopback": added}


async def distant_hot_name(who, seconds, near, far, processes, mixed=False):
    measure = "idle between holders, µs"
    idle = [
        (await hot_name(who, seconds, t.url, 0.001, 0.005, processes, mixed))[measure]
        for t in (near, far)
    ]
    added = (idle[1] - idle[0]) / 1e6 / await added_round_trips(near, far)
    return {measure: idle[1], "round trips more than on loopback": added}


async def web(who, seconds, url, framework):
    rates = [_requests_per_second(framework, lock, url, seconds) for lock in ("no lock", who)]
    return {
        "requests per second": rates[1],
        "added per request, µs": (1 / rates[1] - 1 / rates[0]) * 1e6,
    }


def _requests_per_second(framework, who, url, seconds):
    with WebServer("-m", "benchmarks.web_app", framework, who, url) as app:
        for length in (1, max(round(seconds), 1)):
            command = ["wrk", "-t1", "-c64", f"-d{length}s", app.url]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s*(\S+)", report)[1])
