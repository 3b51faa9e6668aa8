"""Getting a wire to a primary, however earlier attempts are faring."""

import asyncio
import ssl
from collections.abc import Callable

from redis import exceptions

from .._backoff import Backoff
from .._link import Host
from .replicas import Replicas
from .servers import Server
from .wire import Wire

_PAUSES = Backoff(0.01, 0.25)
_PATIENCE = 10.0  # seconds for one attempt
_OVERLAP = 10  # beats after which another attempt starts beside those that hang
_PASSING = ("BUSY ", "NOREPLICAS ", "UNBLOCKED ")
_REJECTED = ("UNKNOWN_CA", "CERTIFICATE")  # in the TLS errors about either side's certificate


class Dialer:
    """A slow server needs a patient attempt, and one whose packets were dropped a fresh one."""

    def __init__(
        self,
        host: Host,
        server: Server,
        replicas: Replicas,
        on_wire: Callable[[Wire], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.failures = 0  # since the last good reply
        self._host = host
        self._server = server
        self._replicas = replicas
        self._on_wire = on_wire
        self._on_failure = on_failure
        self._attempts: set[asyncio.Task[Wire]] = set()
        self._beats = 0  # since the latest attempt began
        self._closed = False

    def start(self) -> None:
        if not self._attempts:
            self._add_attempt()

    def beat(self) -> None:
        self._beats += 1
        if self._attempts and self._beats >= _OVERLAP:
            self._add_attempt()
            self._on_failure(exceptions.TimeoutError("timed out connecting to Redis"))
        self.start()  # in case the application cancelled every task

    def close(self) -> None:
        self._closed = True
        self._abandon()

    def _add_attempt(self) -> None:
        if not self._closed:
            self._beats = 0
            attempt = self._host.spawn(self._attempt())
            self._attempts.add(attempt)
            attempt.add_done_callback(self._ended)

    async def _attempt(self) -> Wire:
        if self.failures > 1:
            await asyncio.sleep(_PAUSES.delay(self.failures - 2))
        async with asyncio.timeout(_PATIENCE):
            wire = await self._server.connect()
            try:
                if asyncio.current_task() in self._attempts:  # redis-py can swallow a cancellation
                    await self._replicas.survey(self._server, wire)
            except BaseException:
                wire.close()
                raise
        return wire

    def _ended(self, attempt: asyncio.Task[Wire]) -> None:
        wanted = attempt in self._attempts
        self._attempts.discard(attempt)
        if attempt.cancelled():
            return
        error = attempt.exception() or attempt.result().error
        if error is None and wanted:
            self._abandon()
            self._on_wire(attempt.result())
        elif error is None:
            attempt.result().close()
        elif wanted and isinstance(error, Exception) and not isinstance(error, TimeoutError):
            self._on_failure(error)  # a credential provider may raise anything

    def _abandon(self) -> None:
        while self._attempts:
            self._attempts.pop().cancel()


def is_passing(error: Exception) -> bool:
    """Whether an error reply is about the server's present state, so worth a new connection."""
    return isinstance(
        error,
        exceptions.ConnectionError  # loading, or a token that has expired
        | exceptions.ReadOnlyError
        | exceptions.ClusterDownError,
    ) or str(error).startswith(_PASSING)


def is_refusal(error: Exception) -> bool:
    """Whether connecting again would fail the same way."""
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return True
    cause = error.__context__
    if isinstance(cause, ssl.SSLError) and any(word in str(cause) for word in _REJECTED):
        return True
    return not (is_passing(error) or isinstance(error, exceptions.TimeoutError | OSError))
