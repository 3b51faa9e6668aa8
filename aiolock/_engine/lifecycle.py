"""When sessions begin and end: on first use, at the loop's shutdown, and in a forked child."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Hashable
from functools import partial

from .._model import timing
from .._redis.link import Link, LinkOwner
from .origin import Origin
from .session import Session

_MAX_IDLE = 8  # Sessions for each loop, so that short-lived clients cannot pile up sockets.

_sessions: dict[asyncio.AbstractEventLoop, dict[Hashable, Session]] = {}
_farewells: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
_inherited: list[object] = []


def session_for(identity: tuple[Origin, Hashable], connect: Callable[[LinkOwner], Link]) -> Session:
    """The running loop's session for a store."""
    loop = asyncio.get_running_loop()
    try:
        session = _sessions[loop][identity]
    except KeyError:
        if loop not in _sessions:
            _watch(loop)
        group = _sessions[loop]
        for idle in [other for other in group.values() if other.idle][: 1 - _MAX_IDLE]:
            idle.close()
        session = group[identity] = Session(connect, identity[0], partial(group.pop, identity))
    return session


def sessions_of(identity: Hashable) -> list[Session]:
    """A store's sessions on every loop."""
    return [found for group in list(_sessions.values()) if (found := group.get(identity))]


def _watch(loop: asyncio.AbstractEventLoop) -> None:
    """Asyncio's only shutdown hook: it closes async generators after the last task has ended."""

    async def farewell() -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if not loop.is_closed():
                await _let_generators_close(loop)
                while sessions := _sessions.get(loop):
                    await asyncio.gather(*[session.shut_down() for session in sessions.values()])
                await asyncio.sleep(0)  # Sockets close on the next turn.
            _sessions.pop(loop, None)
            _farewells.pop(loop, None)

    for closed in [other for other in list(_sessions) if other.is_closed()]:
        _sessions.pop(closed, None)
        _farewells.pop(closed, None)
    _sessions[loop] = {}
    _farewells[loop] = farewell()
    with contextlib.suppress(StopIteration):
        _farewells[loop].asend(None).send(None)


async def _let_generators_close(loop: asyncio.AbstractEventLoop) -> None:
    """They are being closed beside ours, and may have to clean up before they leave a lock."""
    await asyncio.sleep(0)
    me = asyncio.current_task()
    if me and not all(session.idle for session in _sessions.get(loop, {}).values()):
        kind = type(me.get_coro())
        if others := [t for t in asyncio.all_tasks() if t is not me and type(t.get_coro()) is kind]:
            await asyncio.wait(others, timeout=timing.FAREWELL)


def _disown_after_fork() -> None:
    """The parent's locks are not the child's to use, renew or free."""
    for group in _sessions.values():
        for session in group.values():
            session.disown()
    # Collecting these would unregister their sockets from the selector that we share.
    _inherited.append((_sessions.copy(), _farewells.copy()))
    _sessions.clear()
    _farewells.clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_disown_after_fork)
