"""An async function in a process of its own, which talks in lines of JSON."""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Worker(contextlib.AbstractAsyncContextManager):
    """Runs `await job(*arguments)`, hears what it `say`s and returns, and kills it at exit."""

    def __init__(self, job, *arguments, flags=(), **settings):
        module = sys.modules[job.__module__].__spec__.name
        self._command = [*flags, "-m", __name__, module, job.__name__, json.dumps(arguments)]
        self._settings = settings

    async def __aenter__(self):
        pipe = asyncio.subprocess.PIPE
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, *self._command, stdin=pipe, stdout=pipe, cwd=ROOT, limit=2**28,
            **self._settings,
        )  # fmt: skip
        return self

    async def __aexit__(self, *_):
        if self.process.returncode is None:  # not `kill()`, which reaps behind asyncio's back
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGKILL)
        await self.process.communicate()
        self.process.stdin.close()

    async def hear(self):
        line = await self.process.stdout.readline()
        assert line, f"the worker ended with status {await self.process.wait()}"
        return json.loads(line)

    def tell(self):
        """End the job's `cue()`."""
        self.process.stdin.write(b"\n")


@contextlib.asynccontextmanager
async def crew(count, job, *arguments):
    """Workers whose jobs begin with `await cue()`, all set off at the same moment."""
    async with contextlib.AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(Worker(job, *arguments)) for _ in range(count)]
        for worker in workers:
            assert await worker.hear() == "ready"
        for worker in workers:
            worker.tell()
        yield workers


async def together(count, job, *arguments):
    """What each of a crew returns."""
    async with crew(count, job, *arguments) as workers:
        return await asyncio.gather(*(worker.hear() for worker in workers))


def say(message):
    print(json.dumps(message), flush=True)


async def cue():
    say("ready")
    await asyncio.to_thread(sys.stdin.readline)


def run(coroutine):
    """On uvloop, if AIOLOCK_UVLOOP is set."""
    return importlib.import_module("uvloop" if os.getenv("AIOLOCK_UVLOOP") else "asyncio").run(
        coroutine
    )


if __name__ == "__main__":
    module, job, arguments = sys.argv[1:]
    say(run(getattr(importlib.import_module(module), job)(*json.loads(arguments))))
