"""Requests to bytes, and the script's replies to objects."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import hiredis
from redis import exceptions
from redis.asyncio.connection import DefaultParser

from .._model.errors import LossReason
from .._model.messages import Gone, Refused, Reply, Report, Waiting
from .failures import Declined
from .link import Sender
from .script import SCRIPT, SCRIPT_HASH

Request = tuple[Sender, bytes]

_BY_HASH = (b"EVALSHA", SCRIPT_HASH)
_IN_FULL = (b"EVAL", SCRIPT)

pack = cast(Callable[[tuple[bytes | str | int, ...]], bytes], hiredis.pack_command)

# redis-py 5 knows these only on its Cluster client's own connections.
_CLUSTER_ERRORS: dict[str, Callable[[str], Exception]] = {
    "ASK": exceptions.AskError,
    "CLUSTERDOWN": exceptions.ClusterDownError,
    "CROSSSLOT": exceptions.ClusterCrossSlotError,
    "MASTERDOWN": exceptions.MasterDownError,
    "MOVED": exceptions.MovedError,
    "TRYAGAIN": exceptions.TryAgainError,
}


def parse_error(text: str) -> Exception:
    """An error reply, as the exception that redis-py's users know."""
    code, _, detail = text.partition(" ")
    if kind := _CLUSTER_ERRORS.get(code):
        return kind(detail)
    return cast(Callable[[str], Exception], DefaultParser.parse_error)(text)


class _Gaps(dict[int, bytes]):
    """By an argument's length, what stands between it and the argument before it."""

    def __missing__(self, length: int) -> bytes:
        return self.setdefault(length, b"\r\n$%d\r\n" % length)


_GAPS = _Gaps()


def encode(
    requests: Sequence[Request], *, cached: bool, flags: bytes, name_only: bool = False
) -> bytes:
    """One call of the script. protocol.lua describes its `flags`.

    `pack` would take twice as long, because it formats each argument's length anew.
    """
    keys: list[bytes] = []
    arguments: list[bytes] = []
    gap = _GAPS
    for sender, verb in requests:
        key, queue, ticket, terms = sender.key, sender.queue, sender.id, sender.terms
        keys += gap[len(key)], key, gap[len(queue)], queue
        arguments += gap[len(verb)], verb, gap[len(ticket)], ticket, gap[len(terms)], terms
    # A node that is importing the slot may lack the script, and redirects any plain resend.
    command, script = _BY_HASH if cached and not name_only else _IN_FULL
    declared = b"1" if name_only else b"%d" % (2 * len(requests))
    keys[:0] = gap[len(command)], command, gap[len(script)], script, gap[len(declared)], declared
    arguments += gap[len(flags)], flags
    words = (len(keys) + len(arguments)) // 2  # Each comes with its gap.
    return b"*%d%b%b\r\n" % (words, b"".join(keys), b"".join(arguments))


def decode(reply: bytes | list[Any]) -> Reply:
    """A reply that is not a plain integer."""
    if isinstance(reply, bytes):
        place, blocker, ask_at, microseconds = map(int, reply.split())
        return Waiting(place, max(ask_at - microseconds // 1000, 0) / 1000, blocker)
    match reply:
        case [b"busy", record, now]:
            return Refused(None, (record, now))
        case [b"busy"]:
            return Refused()
        case [b"lost", reason]:
            return Gone(LossReason(reason.decode()))
        case [b"unrecorded", holder, left]:
            return Gone(LossReason.REMOVED, (holder, left / 1000))
        case [b"refused", text]:
            return Declined(text.decode(errors="replace"))
        case [b"report", *fields]:
            return Report(fields)
    return parse_error(reply[1].decode(errors="replace"))
