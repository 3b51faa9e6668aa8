"""Which entry an exit belongs to, when many blocks share one lock object.

`__aexit__` is told nothing about its entry, and the task is no guide, as a generator can be left by
another task than entered it. But an `async with` statement enters and leaves from one frame. Calls
by hand, as exit stacks and wrappers make them, are paired by the object that makes them, and then
by the nearest caller that they have in common.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from . import frames
from .hold import Hold


class ByHand(NamedTuple):
    """Where `__aenter__` was called by hand."""

    wrapper: object
    trail: Sequence[FrameType]


# The statements of one lock object that have been entered and not left. A frame with several has
# its innermost here, which leads to the others through `Hold.outer`.
Statements = dict[FrameType, Hold]


def pop(
    statements: Statements, by_hand: dict[Hold, ByHand], frame: FrameType, lock: object
) -> Hold:
    """Take out the block of `lock` that `frame` is leaving."""
    if hold := statements.pop(frame, None):
        if hold.outer:
            statements[frame], hold.outer = hold.outer, None
        return hold
    if frame.f_back and frame.f_code.co_name == "__aexit__" and frames.wrapper_of(frame) is lock:
        return pop(statements, by_hand, frame.f_back, lock)  # A subclass leaves for its caller.
    if hold := _entered_by_hand(by_hand, frame):
        del by_hand[hold]
        return hold
    if not by_hand:
        for caller in frames.callers(frame):  # A decorator may be around `__aexit__`.
            if caller in statements:
                return pop(statements, by_hand, caller, lock)
    raise RuntimeError(
        "cannot tell which entry of this lock is being left; leave from the function or object"
        " that entered, or use acquire() and release() on its lease"
    )


def _entered_by_hand(by_hand: dict[Hold, ByHand], frame: FrameType) -> Hold | None:
    entries = list(by_hand.items())  # a copy, as other threads may share the lock
    if len(entries) > 1 and (wrapper := frames.wrapper_of(frame)) is not None:
        own = [entry for entry in entries if entry[1].wrapper is wrapper]
        if own and type(wrapper) is deque:  # An exit stack unwinds in order, whoever entered.
            return own[-1][0]
        entries = own or entries
    if len(entries) <= 1:
        return entries[0][0] if entries else None
    entries.reverse()  # the blocks of one caller end in the opposite order to their entry
    for caller in frames.callers(frame):
        for hold, entry in entries:
            if caller in entry.trail:
                return hold
    # Compiled code has no frames, and so has only its task to go by.
    task = asyncio.current_task()
    return next((hold for hold, _ in entries if hold.owner is task and not hold.stream), None)
