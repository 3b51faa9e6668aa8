"""The subscription that grants and revocations are pushed to. Nothing depends on it but speed."""

import asyncio
from collections.abc import Callable

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from .._link import Host
from .._telemetry import log
from .protocol import pack
from .wire import Wire

_PATIENCE = 15  # beats
_PING = pack(("PING",))


class Listener:
    def __init__(self, host: Host, connection: Callable[[], AbstractConnection]) -> None:
        self.subscribed = False
        self._host = host
        self._connection = connection
        self._wire: Wire | None = None
        self._pause = 0  # beats until the next attempt
        self._refused = False
        self._connecting = host.spawn(self._subscribe())

    def beat(self) -> None:
        if self._wire:
            self._wire.beat(_PATIENCE, _PING)
        elif self._pause:
            self._pause -= 1
        elif self._connecting.done() and not self._refused:
            self._connecting = self._host.spawn(self._subscribe())

    def close(self) -> None:
        self._refused = True
        self._connecting.cancel()
        if self._wire:
            self._wire.close()

    async def _subscribe(self) -> None:
        try:
            async with asyncio.timeout(5):
                wire = await Wire.open(self._connection)
            if self._refused:  # closed meanwhile, and redis-py swallowed the cancellation
                return wire.close()
            self._wire = wire
            wire.on_message, wire.on_break = self._host.pushed, self._broken
            await wire.call("SUBSCRIBE", self._host.topic)
        except exceptions.ResponseError as error:
            log.info("cannot subscribe, so waiters poll: %s", error)
            self.close()
            self._wire = None
        except Exception as error:
            log.debug("cannot subscribe yet: %s", error)
            self._pause = 10
        else:
            self.subscribed = wire.error is None
            self._host.recheck()  # for what was published before, and to tell Redis

    def _broken(self, _: Exception) -> None:
        self._wire = None
        if self.subscribed:
            self.subscribed = False
            self._host.recheck()  # or Redis would take our waiters for dead
