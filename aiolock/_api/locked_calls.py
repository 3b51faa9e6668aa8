"""How each kind of function runs under `@locked`, and how it finds its lease."""

import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from .._engine.live_ticket import LiveTicket
from .._model.options import LockOptions
from .hold import Hold
from .lease import Lease
from .primitives import AsyncRedisLock
from .stores import Client, Store
from .sync_lock import BaseLock as SyncLock

Function = Callable[..., Any]
Target = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Store | Client, str]]

# The list is emptied when its call ends, since a task that the call started may outlive it.
_current: ContextVar[Sequence[Any]] = ContextVar("aiolock's current lease", default=())


def current_lease() -> Lease:
    """The lease of the innermost `@locked` call. Raises LookupError outside one.

    In a `def` it is an `aiolock.sync.Lease`, whose calls need no `await`.
    """
    for lease in _current.get():
        return lease  # type: ignore[no-any-return]
    raise LookupError("current_lease() works only inside a call of a @locked function")


@contextmanager
def _showing(shown: list[Any], *, last: bool = True) -> Iterator[None]:
    token = _current.set(shown)
    try:
        yield
    finally:
        if last:
            shown.clear()
        with suppress(ValueError):  # The collector closes a coroutine in some other context.
            _current.reset(token)


def coroutine(function: Function, target: Target, options: LockOptions) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        async with AsyncRedisLock(*target(args, kwargs), **options) as lease:
            with _showing([lease]):
                return await function(*args, **kwargs)

    return wrapper


def plain(function: Function, target: Target, options: LockOptions) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        lock = SyncLock(AsyncRedisLock(*target(args, kwargs), **options))
        with lock as lease, _showing([lease]):
            result = function(*args, **kwargs)
        if isinstance(result, CoroutineType | GeneratorType | AsyncGeneratorType):
            if isinstance(result, CoroutineType):
                result.close()
            raise TypeError(
                f"{function!r} returned {result!r}, which would run after the lock is released;"
                " put @locked directly on an `async def`"
            )
        return result

    return wrapper


def stream(function: Function, target: Target, options: LockOptions) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items: AsyncGenerator[Any, Any] = function(*args, **kwargs)
        lock = _StreamLock(*target(args, kwargs), **options)
        async with lock as lease:
            hold, shown = lock.hold, [lease]
            # Behind `@asynccontextmanager` the yield stands for a body, which must stay guarded.
            iterated = hold.stream is inspect.currentframe()
            try:
                lease.check()
                step = _first_step(items)
                while True:
                    try:
                        with _showing(shown, last=False):
                            item = await step
                    except StopAsyncIteration:
                        return
                    lease.check()
                    sent = thrown = None
                    hold.in_block = not iterated  # So a loss cancels nothing of the consumer's.
                    try:
                        sent = yield item
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        thrown = error
                    finally:
                        hold.in_block = True
                    if iterated or thrown is None:
                        lease.check()
                    step = items.asend(sent) if thrown is None else items.athrow(thrown)
            finally:
                with _showing(shown):
                    await items.aclose()

    return wrapper


class _StreamLock(AsyncRedisLock):
    """A lock for one entry, whose hold the caller can reach."""

    hold: Hold
    _needs_take = True

    async def _take(self, hold: Hold, wait: float | None, deadline: float) -> Sequence[LiveTicket]:
        self.hold = hold
        return await super()._take(hold, wait, deadline)


def _first_step(items: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start `items` unknown to asyncio, which would close it beside its wrapper, and unlocked."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return items.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
