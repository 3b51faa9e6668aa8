"""What an error says about the request that got it, and about trying again."""

import re
import ssl
from enum import Enum, auto

from redis import exceptions


class Unsupported(exceptions.RedisError):
    """Locks cannot be kept on this server as it is set up. The text names the cure."""


class Declined(exceptions.ResponseError):
    """The script has turned a request down, and changed nothing."""


class Failure(Enum):
    NOT_NOW = auto()  # It did not run, and may work on a new connection.
    REFUSED = auto()  # It did not run, and would fail the same way again.
    IN_DOUBT = auto()  # It may have run, or may yet. A proxy answers so when its back end is slow.


# Before Redis 7, an error inside a script has no code of its own at the start.
_NOT_NOW = re.compile(r"\b(BUSY|CLUSTERDOWN|LOADING|MASTERDOWN|NOREPLICAS|READONLY|UNBLOCKED) ")
_REFUSED = re.compile(
    r"\b(ASK|CROSSSLOT|MISCONF|MOVED|NOPERM|OOM|WRONGTYPE) "
    r"|maxmemory|key holds a|cannot read|The user executing the script"
)
_MISSING = re.compile(r"(?i)unknown (redis |sub)?command|not allowed|supported|disabled")
_REJECTED = ("UNKNOWN_CA", "CERTIFICATE")  # In the TLS errors about either side's certificate.


def classify(error: Exception) -> Failure:
    """What an error reply to a call of the script means."""
    not_now = exceptions.ConnectionError | exceptions.ReadOnlyError | exceptions.ClusterDownError
    if isinstance(error, not_now) or _NOT_NOW.search(str(error)):
        return Failure.NOT_NOW  # A ConnectionError is a server that loads, or an expired token.
    refusals = Declined | exceptions.AskError | exceptions.ClusterCrossSlotError
    if isinstance(error, refusals) or _REFUSED.search(str(error)) or is_missing(error):
        return Failure.REFUSED
    return Failure.IN_DOUBT


def raise_unless_ready(replies: list[object]) -> None:
    """A server that is busy, loading or waiting for a password has said nothing about itself."""
    for reply in replies:
        if isinstance(reply, Exception) and classify(reply) is Failure.NOT_NOW:
            raise reply


def is_missing(error: Exception) -> bool:
    """Whether a command is forbidden or unknown here, rather than failing for now."""
    return isinstance(error, exceptions.NoPermissionError) or bool(_MISSING.search(str(error)))


def is_refusal(error: Exception) -> bool:
    """Whether connecting again would fail the same way."""
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return True
    cause = error.__context__
    if isinstance(cause, ssl.SSLError) and any(word in str(cause) for word in _REJECTED):
        return True
    passing = isinstance(error, exceptions.TimeoutError | OSError)
    return not (passing or classify(error) is Failure.NOT_NOW)
