"""Distributed locks on Redis for asyncio: safe, fair and fast."""

from ._backoff import Backoff
from ._decorator import locked
from ._errors import LockBusyError, LockError, LockLostError, LockUnavailableError, LossReason
from ._inspect import LockInfo, TicketInfo
from ._leader import LeaderElection
from ._lease import Lease
from ._lock import BaseLock
from ._options import LockOptions
from ._primitives import (
    AsyncRedisLock,
    AsyncRedisMultiLock,
    AsyncRedisRWLock,
    AsyncRedisSemaphore,
    adopt,
)
from ._single_flight import single_flight
from ._store import QuorumStore, RedisStore, Store

__all__ = [
    "AsyncRedisLock",
    "AsyncRedisMultiLock",
    "AsyncRedisRWLock",
    "AsyncRedisSemaphore",
    "Backoff",
    "BaseLock",
    "LeaderElection",
    "Lease",
    "LockBusyError",
    "LockError",
    "LockInfo",
    "LockLostError",
    "LockOptions",
    "LockUnavailableError",
    "LossReason",
    "QuorumStore",
    "RedisStore",
    "Store",
    "TicketInfo",
    "adopt",
    "locked",
    "single_flight",
]
