import asyncio
import gc

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import Cluster, Server


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
async def redis(server):
    async with server.client() as client:
        yield client


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster(timeout=15_000) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    for server in shared_cluster.servers:
        server.admin.flushall()
    return shared_cluster


@pytest.fixture(autouse=True)
async def no_errors_in_callbacks():
    """Most of aiolock runs in loop callbacks, whose errors asyncio would only log."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    yield
    gc.collect(1)
    assert not errors
