"""Waiting for tickets: to be granted, and to be gone."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Sequence

import anyio

from .._core.outcomes import Busy, Granted, Lost, Outcome, Unavailable
from .._model import clock, timing
from .._model.errors import (
    LockBusyError,
    LockError,
    LockLostError,
    LockUnavailableError,
    LossReason,
    Name,
    unavailable,
)
from .._model.info import read_record
from .._model.messages import ADOPT, TRY, WAIT
from .._model.names import Address
from .._model.options import Claim
from .backend import Backend
from .live_ticket import LiveTicket
from .renewal import renew

_IN_GRACE = (
    "Redis may have just lost its data, so nobody enters until earlier holders know;"
    " try again in %.1f s, or raise wait above restart_grace"
)
_TOO_LATE = "its grant was lost or had run out before it could be used"


async def take(
    backend: Backend,
    address: Address,
    claim: Claim,
    deadline: float,
    first: LiveTicket | None = None,
) -> list[LiveTicket]:
    """Return one ticket, which holds the name. Any other way out withdraws it.

    `first` is the ticket of a first attempt that the caller has made.
    """
    start, attempts = math.inf, 0
    while True:
        ticket, first = first or LiveTicket(backend, address, claim, WAIT, deadline), None
        try:
            outcome = await ticket.outcome
        except BaseException as error:
            await withdraw([ticket], error)
            raise
        if ticket.may_enter():
            return [ticket]
        paused = clock.now() < ticket.valid_until and await sit_out_pause([ticket], deadline)
        if clock.now() < ticket.valid_until:
            return [ticket]
        await withdraw([ticket])
        start, now = min(start, ticket.born), clock.now()
        if paused:  # The pause outlasted a short lease, which must not fail the acquire.
            continue
        if now >= deadline or (type(outcome) is Unavailable and outcome.final):
            raise failure(ticket.name, outcome, deadline - start)
        if type(outcome) is not Granted:  # A quorum has no queue, so its waiters try again.
            await asyncio.sleep(min(backend.backoff.delay(attempts), deadline - now))
            attempts += 1


async def take_all(
    backend: Backend, addresses: Sequence[Address], claim: Claim, deadline: float
) -> list[LiveTicket]:
    """Return a ticket for each of the sorted `addresses`, or withdraw them all.

    The names are tried all at once. While it waits for one of them, only earlier names are kept,
    which is why two multi-locks cannot deadlock.
    """
    if len(addresses) == 1:
        return await take(backend, addresses[0], claim, deadline)
    start = clock.now()
    tickets: list[LiveTicket] = []
    try:
        for attempt in itertools.count():
            rest = addresses[len(tickets) :]
            tickets += [LiveTicket(backend, address, claim, TRY, 0) for address in rest]
            outcomes = [await ticket.outcome for ticket in tickets]
            granted = all(type(outcome) is Granted for outcome in outcomes)
            paused = granted and await sit_out_pause(tickets, deadline)
            now = clock.now()
            kept = next((n for n, t in enumerate(tickets) if now >= t.valid_until), None)
            if kept is None:
                break
            # A refusal may be due to a rival's attempt like this one, so even a call that cannot
            # wait has one more try at that name, once both have stepped back.
            outcome = outcomes[kept]
            if (now >= deadline and attempt and not paused) or (
                type(outcome) is Unavailable and outcome.final
            ):
                raise failure(tickets[kept].name, outcome, deadline - start)
            await withdraw(tickets[kept:])
            del tickets[kept:]
            tickets += await take(backend, addresses[kept], claim, deadline)
    except BaseException as error:
        await withdraw(tickets, error)
        raise
    return tickets


async def take_over(
    backend: Backend,
    addresses: Sequence[Address],
    claim: Claim,
    sources: Sequence[tuple[bytes, int]],
) -> list[LiveTicket]:
    """Adopt other tickets' holds, each given by its id and fence."""
    tickets = await _continue(backend, addresses, claim, sources)
    await sit_out_pause(tickets, math.inf)  # To fail would be to give the lock up.
    for ticket in tickets:
        if clock.now() >= ticket.valid_until:
            error = ticket.loss_error()
            await withdraw(tickets)
            raise error
    return tickets


async def _continue(
    backend: Backend,
    addresses: Sequence[Address],
    claim: Claim,
    sources: Sequence[tuple[bytes, int]],
) -> list[LiveTicket]:
    tickets = [
        LiveTicket(backend, address, claim, ADOPT + source_id, 0)
        for address, (source_id, _) in zip(addresses, sources, strict=True)
    ]
    try:
        outcomes = [await ticket.outcome for ticket in tickets]
        for ticket, outcome, (_, fence) in zip(tickets, outcomes, sources, strict=True):
            if clock.now() < ticket.valid_until:
                ticket.fence = fence  # A quorum's servers do not know it.
            elif type(outcome) is Lost:
                raise LockLostError(ticket.name, outcome.reason, fence)
            elif type(outcome) is Granted:
                raise LockLostError(ticket.name, ticket.loss or LossReason.EXPIRED, fence)
            else:
                raise failure(ticket.name, outcome, 0)
    except BaseException as error:
        await withdraw(tickets, error)
        raise
    return tickets


async def park(
    backend: Backend, tickets: Sequence[LiveTicket], claim: Claim
) -> list[tuple[Name, bytes, int]]:
    """Pass the holds to tickets that nobody renews, and return the name, id and fence of each."""
    try:
        sources = [(ticket.id, ticket.fence) for ticket in tickets]
        parked = await _continue(backend, [ticket.address for ticket in tickets], claim, sources)
    except BaseException:
        for ticket in tickets:
            ticket.release(entered=False)
        raise
    for ticket in (*tickets, *parked):
        ticket.forget()
        ticket.loss = None  # A renewal that was sent behind the adoption finds the old id gone.
    return [(ticket.name, ticket.id, ticket.fence) for ticket in parked]


def release(tickets: Sequence[LiveTicket], *, patient: bool = False) -> Awaitable[object]:
    """Release, and wait for Redis to confirm. The release goes on whatever becomes of the wait."""
    for ticket in tickets:
        ticket.release(timing.ANSWER_TO_RELEASE if patient and not ticket.loss else 0)
    if len(tickets) == 1 and not tickets[0].outcome.done():
        return tickets[0].outcome
    return _outcomes(tickets)


async def _outcomes(tickets: Sequence[LiveTicket]) -> None:
    for ticket in tickets:
        if not ticket.outcome.done():
            await ticket.outcome


async def withdraw(tickets: Sequence[LiveTicket], because: BaseException | None = None) -> None:
    """Give up tickets that no lease was made of, and wait for that while Redis is answering."""
    for ticket in tickets:
        ticket.release(entered=False)
    if isinstance(because, asyncio.CancelledError):
        with anyio.CancelScope(shield=True):  # An anyio scope would cancel this await too.
            await release(tickets)
    elif not isinstance(because, GeneratorExit):  # A coroutine being collected cannot await.
        await release(tickets)


async def sit_out_pause(tickets: Sequence[LiveTicket], deadline: float) -> bool:
    """Put off the entry while old holders may not know that Redis has forgotten them.

    Returns whether there was a pause. Any other way out withdraws the tickets.
    """
    session, paused = tickets[0].session, False
    try:
        while (now := clock.now()) < session.paused_until:
            pauses = [(session.pause(ticket.key), ticket.name) for ticket in tickets]
            for pause, name in pauses:
                if pause.grace_ends > max(deadline, now):
                    raise LockUnavailableError(name, detail=_IN_GRACE % (pause.grace_ends - now))
            # The caution is heeded once, since a shard that is down renews it again and again.
            if (
                ends := max(pause.grace_ends if paused else max(pause) for pause, _ in pauses)
            ) <= now:
                break
            paused = True
            await asyncio.sleep(ends - now)
        if paused and not tickets[0].claim.renew:  # The pause must not come out of its ttl.
            await renew(tickets)
    except BaseException as error:
        await withdraw(tickets, error)
        raise
    return paused


def failure(name: Name, outcome: Outcome, wait: float) -> LockError:
    if type(outcome) is Busy:
        holder = read_record(*outcome.holder)[1] if outcome.holder else None
        return LockBusyError(name, round(max(wait, 0), 2), holder=holder)
    if type(outcome) is Unavailable:
        return unavailable(name, outcome.cause)
    return LockUnavailableError(name, _TOO_LATE)
