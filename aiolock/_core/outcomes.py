"""What a ticket tells its owner."""

from dataclasses import dataclass

from .._model.errors import LossReason


@dataclass(slots=True)
class Granted:
    vanished: bool = False  # As `Vanished`, in the same reply as the grant.


@dataclass(slots=True)
class Vanished:
    """Redis had lost the waiter, which is queued again. It may have lost the holder too."""


@dataclass(slots=True)
class Busy:
    """Others hold the name, and Redis has confirmed that the ticket is not in its queue."""

    holder: tuple[bytes, int] | None = None  # As in `Refused`.


@dataclass(slots=True)
class Unavailable:
    cause: Exception | None  # None if Redis was silent.
    final: bool = True  # False if another attempt may do better.


@dataclass(slots=True)
class RenewedLate:
    seconds: float


@dataclass(slots=True)
class Lost:
    reason: LossReason
    overdue: float = 0  # For how long a renewal had been due.
    error: Exception | None = None  # Why it had failed.


@dataclass(slots=True)
class Released:
    confirmed: bool = True  # False if Redis is not answering. The ticket goes on trying.
    cause: Exception | None = None


GRANTED, RELEASED = Granted(), Released()

Outcome = Granted | Vanished | Busy | Unavailable | RenewedLate | Lost | Released
