"""The seam between tickets and Redis: verbs go down, replies come up."""

import asyncio
from collections.abc import Coroutine, Sized
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ._errors import LossReason

T = TypeVar("T")

# The verbs of protocol.lua.
WAIT = b"wait"
TRY = b"try"
ADOPT = b"adopt "  # + the id to take over from
RENEW = b"renew"
CHECK = b"check"
RELEASE = b"release"
PASS = b"pass"
BURY = b"bury"
REST = b"rest release"
REST_BURY = b"rest bury"
REVOKE = b"revoke"
REVOKE_NOW = b"revoke now"
PEEK = b"peek"
INSPECT = b"inspect"
VOTE = b"vote "  # + a fence to remember

# Each verb that leaves, and its form for a ticket whose acquire may yet arrive.
BURYING = {RELEASE: BURY, PASS: BURY, BURY: BURY, REST: REST_BURY, REST_BURY: REST_BURY}
HAUNT = 300.0  # seconds to keep withdrawing an acquire that a stalled server may yet run


@dataclass(slots=True)
class Waiting:
    place: int  # the fence that it will have. A ticket that must queue again gets a new one
    ahead: int  # the place just before it, or 0 if unknown
    retry: float  # seconds until the blocker expires
    blocker: int  # its fence, which changes when the queue moves


@dataclass(slots=True)
class Busy:
    """Not granted, and not queued."""

    cause: Exception | None = None  # if that is no other holder's doing


@dataclass(slots=True)
class Lost:
    reason: LossReason


@dataclass(slots=True)
class Report:
    fields: list[Any]


# An int means "done", and is the ticket's fence where there is one to tell (otherwise 0 or 1).
Reply = int | Waiting | Busy | Lost | Report | Exception


class Sender(Protocol):
    """Whoever a request is about, and its reply is for."""

    key: bytes
    queue: bytes
    id: bytes
    terms: bytes
    born: float  # no request with its id was sent before this

    def answer(self, verb: bytes, reply: Reply, sent: float) -> None:
        """Take the reply to a request that Redis ran no earlier than `sent`."""

    def again(self, verb: bytes, *, in_doubt: bool) -> bytes | None:
        """Say what to send in place of a request that got no reply, or None for nothing.

        A request `in_doubt` may have run, or may still arrive.
        """


class Host(Protocol):
    """What a link needs of the session that owns it."""

    loop: asyncio.AbstractEventLoop
    topic: bytes

    @property
    def lines(self) -> Sized:
        """The names that tickets are waiting for."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]: ...

    def pushed(self, message: bytes) -> None: ...

    def recheck(self) -> None:
        """Ask Redis about every ticket, because something may have been missed."""


class Link(Protocol):
    """Carries requests to one server, a Cluster or a quorum, and resends them until answered."""

    @property
    def replicated(self) -> bool:
        """Whether a grant counts only once replicas have it."""

    def submit(self, sender: Sender, verb: bytes) -> None:
        """Send a request. Its sender hears nothing before this returns."""

    def listen(self, key: bytes) -> bool:
        """Ask for pushes about `key`. Returns whether they are already flowing."""

    def trouble(self, key: bytes) -> Exception | None:
        """Why requests about `key` are going unanswered, if they are."""

    def beat(self) -> None:
        """Called every BEAT seconds. Time-outs count beats, so a blocked loop causes none."""

    def close(self) -> None: ...


BEAT = 0.1
