import pytest

from aiolock import RedisStore


@pytest.fixture(params=["server", "cluster"])
def fleet(request):
    """Makes the store of one more process."""
    servers = request.getfixturevalue(request.param)
    return lambda: RedisStore(servers.client())
