"""The benchmark's Redis: in a container where that is possible, otherwise a local process."""

import contextlib
import sys
from dataclasses import dataclass

from docker.errors import DockerException, ImageNotFound
from requests import RequestException
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from tests.support.servers import HOST, Server

UNOBTAINABLE = (DockerException, RequestException)


@dataclass
class Target:
    port: int
    where: str

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}"


def engine():
    """A client of the local Docker engine that gives up within seconds."""
    client = DockerClient(timeout=5).client
    if not client.api.base_url.startswith("http+docker://localhost"):
        raise DockerException("the engine is not on this machine")
    return contextlib.closing(client)


@contextlib.contextmanager
def redis_server(image):
    """With no `image`, a local process."""
    with contextlib.ExitStack() as stack:
        target = None
        if image:
            try:
                target = Target(stack.enter_context(_container(image)), f"container of {image}")
            except UNOBTAINABLE as error:
                reason = str(error).splitlines()[0][:200]
                print(f"No container of {image} ({reason}).", file=sys.stderr)
                print("Using a local redis-server.", file=sys.stderr)
        yield target or Target(stack.enter_context(Server()).port, "local process")


@contextlib.contextmanager
def _container(image):
    with engine() as docker:
        try:
            docker.images.get(image)
        except ImageNotFound:
            docker.images.get_registry_data(image)  # fails in seconds, where a pull can hang
    testcontainers_config.ryuk_disabled = True  # one more image to pull; `with` cleans up
    container = DockerContainer(image, command="redis-server --save '' --protected-mode no")
    container.ports["6379/tcp"] = (HOST, None)
    container.waiting_for(LogMessageWaitStrategy("Ready to accept connections"))
    with container:
        yield int(container.get_docker_client().port(container.get_container_id(), 6379))
