"""Many callers want a value that one of them must create."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from time import monotonic
from typing import Any, TypeVar, Unpack

from ._errors import LockBusyError, Name, unavailable
from ._options import LockOptions
from ._primitives import AsyncRedisRWLock
from ._store import Client, Store, as_store

T = TypeVar("T")

# A process's callers for one name. The first acts. Each of the others waits for the value, or for
# None, which means that it is now the first.
Callers = deque[asyncio.Future[Any]]
_flights: dict[Hashable, Callers] = {}

_LEAST_WAIT = 1.0  # for the get() of another caller, which is not a wait for the lock


async def single_flight(
    store: Store | Client,
    name: Name,
    *,
    get: Callable[[], Awaitable[T | None]],
    create: Callable[[], Awaitable[object]],
    **options: Unpack[LockOptions],
) -> T:
    """Return `await get()`. While that is None, one caller in the fleet runs `create()`.

    `create` must store the value where `get` finds it. If it raises, its caller gets the error and
    another caller takes over. Callers in one process share their `get()` calls, so a name must
    always stand for the same value. Raises the lock's errors, as `async with` does.
    """
    store, loop = as_store(store), asyncio.get_running_loop()
    lock = AsyncRedisRWLock(store, name, **options)
    key, wait = lock._addresses[0][1], lock.write()._claim.wait
    deadline = math.inf if wait is None else monotonic() + wait
    where = (loop, store._origin, key)
    callers = _flights.setdefault(where, deque())
    turn = loop.create_future()
    callers.append(turn)

    async def look() -> T | None:
        # Only for those who came before this get(): a later one may have deleted the value.
        served = len(callers) - 1
        value = await get()
        if value is not None:
            callers.popleft()
            for _ in range(served):
                if not (follower := callers.popleft()).done():
                    follower.set_result(value)
            callers.appendleft(turn)
        return value

    try:
        value: T | None = None
        if callers[0] is not turn:
            try:
                async with asyncio.timeout(None if wait is None else max(wait, _LEAST_WAIT)):
                    value = await turn
            except TimeoutError:
                trouble = store._session().link.trouble(key)
                raise (
                    unavailable(name, trouble) if trouble else LockBusyError(name, wait)
                ) from trouble
        if value is None:
            value = await _obtain(lock, look, create, deadline)
        if value is None:
            raise RuntimeError(f"get() found nothing after create() for {name!r}; it must store it")
        return value
    finally:
        if callers and callers[0] is turn:
            _pass_turn(where, callers)


async def _obtain(
    lock: AsyncRedisRWLock,
    look: Callable[[], Awaitable[T | None]],
    create: Callable[[], Awaitable[object]],
    deadline: float,
) -> T | None:
    async def create_once(wait: float) -> T | None:
        async with lock.write(wait=wait):
            if (value := await look()) is not None:
                return value
            await create()
        return await look()

    if (value := await look()) is not None:
        return value
    try:
        return await create_once(0)
    except LockBusyError as busy:
        if busy.name != lock._addresses[0][0]:  # raised inside create()
            raise
    # As readers, all the waiting processes are let through together when the creator leaves.
    await (await lock.read().acquire(max(deadline - monotonic(), 0))).release()
    if (value := await look()) is not None:
        return value
    return await create_once(max(deadline - monotonic(), 0))


def _pass_turn(where: Hashable, callers: Callers) -> None:
    callers.popleft()
    while callers and callers[0].done():  # cancelled while waiting
        callers.popleft()
    if callers:
        callers[0].set_result(None)
    else:
        del _flights[where]
