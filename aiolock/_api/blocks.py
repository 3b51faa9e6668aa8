"""Which entry an exit belongs to, when many blocks share one lock object.

`__aexit__` is told nothing about its entry, and the task is no guide, as a generator can be left by
another task than entered it. But an `async with` statement enters and leaves from one frame. Calls
by hand, as exit stacks and wrappers make them, are paired by the object that makes them, and then
by the nearest caller that they have in common.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from . import frames
from .hold import Hold


@dataclass(slots=True, eq=False)
class ByHand:
    """Where `__aenter__` was called by hand."""

    wrapper: object
    trail: Sequence[FrameType]


# The blocks of one lock object that have been entered and not left, by where they began. A frame
# with several has its innermost here, which leads to the others through `Hold.outer`.
OpenBlocks = dict[FrameType | ByHand, Hold]


def pop(blocks: OpenBlocks, frame: FrameType, lock: object) -> Hold:
    """Take out the block of `lock` that `frame` is leaving."""
    if hold := blocks.pop(frame, None):
        if hold.outer:
            blocks[frame] = hold.outer
        return hold
    if frame.f_back and frame.f_code.co_name == "__aexit__" and frames.wrapper_of(frame) is lock:
        return pop(blocks, frame.f_back, lock)  # A subclass leaves for its caller.
    # This reads a copy, as other threads may share the lock.
    by_hand = {entry: hold for entry, hold in blocks.copy().items() if type(entry) is ByHand}
    if entry := _entered_by_hand(by_hand, frame):
        return blocks.pop(entry)
    if not by_hand:
        for caller in frames.callers(frame):  # A decorator may be around `__aexit__`.
            if caller in blocks:
                return pop(blocks, caller, lock)
    raise RuntimeError(
        "cannot tell which entry of this lock is being left; leave from the function or object"
        " that entered, or use acquire() and release() on its lease"
    )


def _entered_by_hand(holds: dict[ByHand, Hold], frame: FrameType) -> ByHand | None:
    entries = list(holds)
    if len(entries) > 1 and (wrapper := frames.wrapper_of(frame)) is not None:
        own = [entry for entry in entries if entry.wrapper is wrapper]
        if own and type(wrapper) is deque:  # An exit stack unwinds in order, whoever entered.
            return own[-1]
        entries = own or entries
    if len(entries) <= 1:
        return entries[0] if entries else None
    entries.reverse()  # The blocks of one caller end in the opposite order to their entry.
    for caller in frames.callers(frame):
        for entry in entries:
            if caller in entry.trail:
                return entry
    # Compiled code has no frames, and so has only its task to go by.
    task = asyncio.current_task()
    return next((e for e in entries if holds[e].owner is task and not holds[e].stream), None)
