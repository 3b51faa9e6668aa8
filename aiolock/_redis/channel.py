"""The link to one primary: batching, acknowledgement by replicas, reconnecting and resending."""

import math
from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import Any

from redis import exceptions

from .._link import BEAT, PASS, Host, Sender
from .._telemetry import log
from .dialer import Dialer, is_passing, is_refusal
from .listener import Listener
from .protocol import Request, decode, encode
from .replicas import Replicas
from .servers import Server
from .vigil import Vigil
from .wire import Wire

_BATCH = 32  # requests in one write. Redis works on one batch while Python builds the next
_BURST = 512  # requests written in one turn of the loop, after an outage


@dataclass(slots=True)
class Flight:
    calls: list[list[Request]]  # each is one call of the script
    sent: float
    replicas: int  # that a WAIT behind the calls asks for
    name_only: bool


class Channel:
    _per_call = _BATCH

    def __init__(self, host: Host, server: Server, replicas: int | None, notify: bool) -> None:
        self._host = host
        self._replicas = Replicas(replicas)
        self._notify = notify
        self._wire: Wire | None = None
        self._listener: Listener | None = None
        self._backlog: list[Request] = []
        self._flights: deque[Flight] = deque()
        self._vigil = Vigil(host.loop, self._flights)
        self._cached = False  # whether the server should have the script
        self._dialer = Dialer(host, server, self._replicas, self._connected, self._not_connected)
        self._beats_down = 0
        self._timeouts = 0  # of a wire, since the last good reply
        self.error: Exception | None = None
        self.down_since = monotonic()  # nothing was written after it; infinite while connected

    @property
    def replicated(self) -> bool:
        return self._replicas.needed > 0

    def submit(self, sender: Sender, verb: bytes) -> None:
        backlog = self._backlog
        backlog.append((sender, verb))
        if self._wire is None:
            self._dialer.start()
        elif len(backlog) >= _BATCH:
            self._flush()
        elif verb is PASS:
            if len(backlog) == 1:
                self._host.loop.call_soon(self._flush_once_still, 1)
        elif not self._flights:
            self._flush()
            if not self._host.lines:  # under contention the other processes need the CPU more
                self._vigil.keep()
        elif len(backlog) == 1:
            self._host.loop.call_soon(self._flush)

    def listen(self, key: bytes) -> bool:
        if self._listener is None and self._wire and self._notify:
            # It lives and dies with the wire, so a deposed primary cannot push to us.
            self._listener = Listener(self._host, self._wire.twin)
        return self._listener is not None and self._listener.subscribed

    def trouble(self, key: bytes) -> Exception | None:
        if self.error is None and (self._wire.quiet if self._wire else self._beats_down >= 3):
            return exceptions.TimeoutError("Redis is not answering")
        return self.error

    def beat(self) -> None:
        self._vigil.beat()
        if self._wire:
            patience = min(1.5 ** min(self._timeouts, 6), 10)  # a slow server gets ever more
            self._wire.beat(patience / BEAT, self._replicas.ping, self._pinged)
        elif self._backlog:
            self._beats_down += 1
            self._dialer.beat()
        if self._listener:
            self._listener.beat()

    def close(self) -> None:
        self._dialer.close()
        self._hang_up()

    # Sending and settling

    def _flush_once_still(self, size: int) -> None:
        """Nobody is kept out while a name passes from task to task, so the run is one write."""
        if len(self._backlog) > size:
            self._host.loop.call_soon(self._flush_once_still, len(self._backlog))
        else:
            self._flush()

    def _flush(self) -> None:
        requests, size = self._backlog, self._per_call
        if not requests or self._wire is None:
            return
        self._backlog = []
        if len(requests) <= size:
            return self._send([requests])
        if len(requests) > _BURST:
            requests, self._backlog = requests[:_BURST], requests[_BURST:]
            self._host.loop.call_soon(self._flush)
        self._send([requests[i : i + size] for i in range(0, len(requests), size)])

    def _send(
        self, calls: list[list[Request]], before: bytes = b"", name_only: bool = False
    ) -> None:
        assert self._wire
        subscribed = self._listener is not None and self._listener.subscribed
        data = [before] if before else []
        for call in calls:
            data.append(
                encode(call, cached=self._cached, subscribed=subscribed, name_only=name_only)
            )
            self._cached = True
        if needed := self._replicas.needed:
            data.append(self._replicas.wait())
        sent = monotonic()
        self._wire.send(b"".join(data), len(data), self._settle)
        self._flights.append(Flight(calls, sent, needed, name_only))

    def _settle(self, replies: list[Any]) -> None:
        assert self._wire
        flight = self._flights[0]
        shortfall = flight.replicas and self._replicas.shortfall(replies.pop(), flight.replicas)
        if shortfall:
            return self._wire.fail(shortfall)
        del replies[: -len(flight.calls)]  # to what was sent before the calls
        for results in replies:  # a passing error anywhere means that the whole flight is resent
            for i, reply in enumerate(results if type(results) is list else [results]):
                if type(reply) is list:
                    reply = results[i] = decode(reply)
                if isinstance(reply, Exception) and is_passing(reply):
                    return self._wire.fail(reply)
        self._flights.popleft()
        self.error, self._dialer.failures, self._timeouts = None, 0, 0
        for i, call in enumerate(flight.calls):
            if type(results := replies[i]) is list:
                self._deliver(call, results, flight.sent)
            else:
                self._refused(call, results, flight)

    def _deliver(self, call: list[Request], results: list[Any], sent: float) -> None:
        for i, (sender, verb) in enumerate(call):
            sender.answer(verb, results[i], sent)

    def _refused(self, call: list[Request], error: Exception, flight: Flight) -> None:
        """The script did not run."""
        if isinstance(error, exceptions.NoScriptError):
            self._cached = False
            self._backlog[:0] = current(call, in_doubt=False)
            self._flush()
        elif len(call) == 1:
            self._deliver(call, [error], flight.sent)
        elif requests := current(call, in_doubt=False):  # so that one bad key fails alone
            self._send([[request] for request in requests])

    def _pinged(self, replies: list[Any]) -> None:
        self._replicas.recount(replies)
        if not (self._flights or self._backlog):
            self.error = None

    # Connecting

    def _connected(self, wire: Wire) -> None:
        wire.on_break, self.down_since = self._broken, math.inf
        self._backlog = current(self._backlog, in_doubt=False)
        self._wire, self._cached, self._beats_down = wire, False, 0
        self._flush()

    def _not_connected(self, error: Exception) -> None:
        self._failed(error)
        if is_refusal(error):
            requests, self._backlog = self._backlog, []
            self._deliver(requests, [error] * len(requests), monotonic())
        self._reroute()

    def _broken(self, error: Exception) -> None:
        self._failed(error)
        self._timeouts += isinstance(error, exceptions.TimeoutError)
        self._hang_up()
        unanswered = [request for f in self._flights for call in f.calls for request in call]
        self._flights.clear()
        self._backlog[:0] = current(unanswered, in_doubt=True)
        self._reroute()
        self._host.recheck()  # Redis may have restarted

    def _failed(self, error: Exception) -> None:
        log.debug("connection to Redis failed: %s", error)
        self.error = error
        self._dialer.failures += 1

    def _reroute(self) -> None:
        """The server cannot be reached: try again, for the requests that are still needed."""
        self._backlog = current(self._backlog, in_doubt=False)
        if self._backlog:
            self._dialer.start()

    def _hang_up(self) -> None:
        for end in (self._wire, self._listener):
            if end:
                end.close()
        self._wire = self._listener = None
        self.down_since = monotonic()


def current(requests: list[Request], *, in_doubt: bool) -> list[Request]:
    """What the senders of unanswered requests want sent now."""
    renewed = [(sender, sender.again(verb, in_doubt=in_doubt)) for sender, verb in requests]
    return [(sender, verb) for sender, verb in renewed if verb]
