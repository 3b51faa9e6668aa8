"""A handler that takes a lock of its own for each request: web_app FRAMEWORK WHO URL PORT."""

import asyncio
import itertools
import sys

from tests.support.servers import HOST
from tests.support.workers import run

from .contenders import contender


async def serve(framework, who, url, port):
    numbers = itertools.count()

    async def work():
        async with lock(f"lock:{next(numbers)}"):
            return "ok"

    async with contender(who, url) as lock:
        if framework == "FastAPI":
            import fastapi
            import uvicorn

            app = fastapi.FastAPI()
            app.get("/")(work)
            await uvicorn.Server(uvicorn.Config(app, HOST, int(port), log_level="error")).serve()
        else:
            from aiohttp import web

            async def handler(request):
                return web.Response(text=await work())

            app = web.Application()
            app.router.add_get("/", handler)
            runner = web.AppRunner(app, access_log=None)
            await runner.setup()
            await web.TCPSite(runner, HOST, int(port)).start()
            await asyncio.sleep(600)


if __name__ == "__main__":
    run(serve(*sys.argv[1:]))
