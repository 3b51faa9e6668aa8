"""What the interpreter knows about where a block is, and about who runs it.

A block usually stays in the task that entered it. A block in a *stream*, an async generator that is
iterated, does not: any task may pull the next item, and at a `yield` nobody runs it at all. The
generator behind an `@asynccontextmanager` is no stream: its `yield` stands for the caller's body.
"""

import asyncio
import dis
import gc
from collections.abc import Iterator
from contextlib import AsyncExitStack, aclosing
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, MethodType
from typing import Any

Task = asyncio.Task[Any]

# The statement awaits the result of `__aenter__` with an instruction that nothing else uses. Since
# Python 3.14 the call before it is an ordinary one, which is longer.
_AWAIT, _OF_AN_ENTRY = dis.opmap["GET_AWAITABLE"], 1
_CALL_LENGTH = 2 if "BEFORE_ASYNC_WITH" in dis.opmap else 8

# The types that an await passes through. Most have no public name.
_STEPS = {
    "anext_awaitable",
    "async_generator",
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine",
    "coroutine_wrapper",
}


def at_async_with(frame: FrameType) -> bool:
    """Whether `frame` calls `__aenter__` by an `async with` statement, rather than by hand."""
    code, at = frame.f_code.co_code, frame.f_lasti + _CALL_LENGTH
    return at < len(code) and code[at] == _AWAIT and code[at + 1] == _OF_AN_ENTRY


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The coroutines and async generators that this task is running, from `frame` outwards."""
    while frame:
        if frame.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
            yield frame
        elif frame.f_globals.get("__package__") == "asyncio":
            return  # An eager task takes its first step on top of its parent's frames.
        frame = frame.f_back


def trail_from(frame: FrameType) -> tuple[list[FrameType], FrameType | None]:
    """The callers from `frame` out to the nearest stream, and that stream if there is one."""
    trail = []
    for caller in callers(frame):
        trail.append(caller)
        if caller.f_code.co_flags & CO_ASYNC_GENERATOR:
            puller = caller.f_back
            if not puller or puller.f_code.co_name != "__aenter__":
                return trail, caller
    return trail, None


def wrapper_of(frame: FrameType) -> object:
    """What identifies the object whose method runs in `frame`, or None for a plain function."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    wrapper = frame.f_locals.get("self")
    if isinstance(wrapper, AsyncExitStack):
        # `pop_all()` moves this very list to a new stack, and the duty to leave goes with it.
        return getattr(wrapper, "_exit_callbacks", wrapper)
    return wrapper


def has_ended(stream: FrameType) -> bool:
    """Whether the generator has finished, at which its frame takes over what it refers to."""
    return any(value is stream.f_code for value in gc.get_referents(stream))


def position(task: Task) -> tuple[object, ...]:
    """The place in the code at which a suspended task waits."""
    return tuple((frame.f_code, frame.f_lasti) for _, frame in _awaiting(task))


def runs(task: Task, stream: FrameType) -> bool:
    """Whether a suspended task waits inside `stream`."""
    return any(frame is stream for _, frame in _awaiting(task))


def closes(task: Task, stream: FrameType) -> bool:
    """Whether a suspended task waits inside `async with aclosing(stream)`."""
    return _refers_to([step for step, _ in _awaiting(task)], stream, closing=True)


def consumes(task: Task, stream: FrameType) -> bool:
    """Whether a suspended task is iterating over `stream`, or has it in a variable."""
    return _refers_to([step for step, _ in _awaiting(task)], stream, closing=False)


def _refers_to(steps: list[object], stream: FrameType, *, closing: bool) -> bool:
    """Search the variables and open statements of `steps`, and of the generators found there."""
    seen = set()
    while steps:
        for value in gc.get_referents(steps.pop()):
            # An open `async with` keeps its bound `__aexit__`, or since Python 3.14 the two apart.
            if type(value) is MethodType:
                value = value.__self__
            if type(value) is aclosing:
                value = vars(value)["thing"]
            elif closing:
                continue
            if type(value) is AsyncGeneratorType and value not in seen:
                if value.ag_frame is stream:
                    return True
                seen.add(value)
                steps.append(value)
    return False


def _awaiting(task: Task) -> Iterator[tuple[object, FrameType]]:
    """Each coroutine or generator that a suspended task waits in, outermost first."""
    # A task that has ended its pull still refers to the generator.
    step: Any = None if task.done() else task.get_coro()
    while step is not None:
        frame: FrameType | None
        if isinstance(step, CoroutineType):
            frame, inner = step.cr_frame, step.cr_await
        elif isinstance(step, AsyncGeneratorType):
            frame, inner = step.ag_frame, step.ag_await
        elif isinstance(step, GeneratorType):
            frame, inner = step.gi_frame, step.gi_yieldfrom
        elif hasattr(step, "cr_await"):  # a compiled coroutine
            frame, inner = None, step.cr_await
        else:  # Only the collector sees what a wrapper, such as that of `anext()`, drives.
            wrapped = (value for value in gc.get_referents(step) if type(value).__name__ in _STEPS)
            frame, inner = None, next(wrapped, None)
        if frame:
            yield step, frame
        step = inner
