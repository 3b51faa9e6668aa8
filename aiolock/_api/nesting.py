"""Asking for a name that this process holds: share it, queue, or refuse to wait on oneself."""

import asyncio
import inspect
import weakref
from collections.abc import Mapping
from types import FrameType

from .._engine.live_ticket import LiveTicket
from .._model import clock
from .._model.options import WHOLE, Claim, shown
from . import frames
from .frames import Task
from .hold import Hold, Place, owners_at
from .owners import Owner, ThreadOwner, kind_of, roaming


async def ticket_to_share(place: Place, asking: Hold, *, waits: bool) -> LiveTicket | None:
    """The ticket of an enclosing hold that `asking` can use, or None if it must queue."""
    claim = asking.claim
    if not (claim.reentrant or asking.in_block):
        return None
    own = await _own_holds(place, asking.owner)
    now = clock.now()
    for hold, ticket in own.items():
        # Queued, a reader inside its own read could wait for a writer that waits for it.
        rereads = hold.in_block and _reads(claim) and _reads(ticket.claim)
        if rereads or (claim.reentrant and ticket.claim.weight >= claim.weight):
            if now < ticket.valid_until:
                return ticket
            if hold.in_block:
                raise ticket.loss_error()
    lasting = {ticket for ticket in own.values() if ticket.claim.renew and now < ticket.valid_until}
    if waits and sum(ticket.claim.weight for ticket in lasting) + claim.weight > claim.limit:
        ticket = lasting.pop()
        advice = "pass reentrant=True to nest it"
        if ticket.claim.weight < claim.weight:
            advice = "a hold cannot be upgraded, so leave it first"
        elif any(hold.stream for hold in own):
            advice = "close the async generator that has it, or " + advice
        raise RuntimeError(
            f"this {kind_of(asking.owner)} already holds lock {ticket.name!r} and would wait for"
            f" itself; {advice}"
        )
    return None


def local_holder(place: Place) -> str:
    """Advice for a LockBusyError if the name is held in this process, or else nothing."""
    now = clock.now()
    for holds in owners_at(place).values():
        for hold, ticket in holds.items():
            if now >= ticket.valid_until:
                continue
            if isinstance(hold.owner, ThreadOwner):
                return (
                    f"a thread of this process holds it: {shown(hold.owner.name)}. Try again later,"
                    " unless that thread waits for this one"
                )
            task = shown(hold.owner.get_name())
            if hold.stream:
                return (
                    f"the async generator {hold.stream.f_code.co_qualname}(), started by task"
                    f" {task} of this process, holds it until it is finished or closed"
                )
            function = getattr(hold.owner.get_coro(), "__qualname__", "a coroutine")
            return (
                f"a task of this process holds it: {task}, running {function}. Try again later,"
                " unless that task awaits this one: a hold does not extend to child tasks, such as"
                " those of gather()"
            )
    return ""


async def _own_holds(place: Place, task: Owner) -> Mapping[Hold, LiveTicket]:
    """The holds that cannot end while `task` waits."""
    owners = owners_at(place)
    if isinstance(task, ThreadOwner):
        holds, here = owners.get(task, {}).items(), roaming.get()
        return {hold: t for hold, t in holds if not hold.roams or weakref.ref(hold) in here}
    if None not in owners:
        return owners.get(task, {})
    running = set(frames.callers(inspect.currentframe()))
    own, paused = dict(owners.get(task, {})), {}
    for hold, ticket in owners[None].items():
        if hold.stream in running:
            own[hold] = ticket
        elif hold.owner is task:
            paused[hold] = ticket
    for hold, ticket in paused.items():
        # A stream that the task has dropped, as `break` does, is about to be closed by asyncio.
        if hold.stream and await _consumes(task, hold.stream):
            own[hold] = ticket
    return {hold: ticket for hold, ticket in own.items() if not hold.released}


async def _consumes(task: Task, stream: FrameType) -> bool:
    async def look() -> bool:
        return frames.runs(task, stream) or frames.consumes(task, stream)

    # A task's open loops can be seen only while it is suspended, so another task has to look.
    return await asyncio.Task(look())


def _reads(claim: Claim) -> bool:
    return claim.weight < claim.limit == WHOLE
