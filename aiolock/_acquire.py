"""Waiting for a ticket to be granted, and for it to be gone."""

import asyncio
from collections.abc import Sequence
from time import monotonic

import anyio

from ._errors import LockBusyError, LockLostError, LossReason, unavailable
from ._link import ADOPT, TRY, WAIT
from ._names import Address
from ._options import Claim
from ._store import Store
from ._telemetry import log
from ._ticket import WAITING, Ticket

_ONE_TRY = 1.0  # seconds for Redis to answer when there is no time to wait
_LEAST_WAIT = 0.25  # and when there is very little
_RELEASE = 2.0


async def take(
    store: Store,
    address: Address,
    claim: Claim,
    deadline: float,
    source: tuple[bytes, int] | None = None,
) -> Ticket:
    """Return a ticket that holds the name. Any other way out withdraws it.

    With `source`, an id and its fence, take over that hold instead of queueing.
    """
    start = now = monotonic()
    attempts = 0
    while True:
        if deadline > now:
            verb, answer_by = WAIT, max(deadline, now + _LEAST_WAIT)
        else:
            verb, answer_by = ADOPT + source[0] if source else TRY, now + _ONE_TRY
        ticket = Ticket(store._session(), address, claim, store._backoff, verb, deadline, answer_by)
        try:
            await ticket.changed
        except BaseException as error:
            await withdraw([ticket], error)
            raise
        now = monotonic()
        if now < ticket.valid_until:
            if source:
                ticket.fence = source[1]
            return ticket

        spoiled = ticket.granted or ticket.loss is not None  # before this task could enter
        unanswered = ticket.state is WAITING and not ticket.place
        refusal = ticket.busy.cause if ticket.busy else ticket.error
        await withdraw([ticket])
        if spoiled and source:
            raise LockLostError(ticket.name, ticket.loss or LossReason.EXPIRED, source[1])
        if ticket.busy and now < deadline:  # a quorum has no queue
            await asyncio.sleep(min(store._backoff.delay(attempts), deadline - now))
            attempts += 1
        if (spoiled or ticket.busy) and now < deadline:
            now = monotonic()
            continue
        # "Busy" is a claim about now, so it needs Redis to have answered the withdrawal too.
        if refusal or unanswered or ticket.leaving or (spoiled and not ticket.place):
            raise unavailable(ticket.name, refusal or ticket.session.link.trouble(ticket.key))
        raise LockBusyError(ticket.name, round(max(deadline - start, 0), 2))


async def withdraw(tickets: Sequence[Ticket], because: BaseException | None = None) -> None:
    """Give up tickets that no lease was made of, and wait for that while Redis is answering."""
    for ticket in tickets:
        ticket.leave(withdraw=True)
    if isinstance(because, asyncio.CancelledError):
        with anyio.CancelScope(shield=True):  # an anyio scope would cancel this await too
            await leave(tickets)
    elif not isinstance(because, GeneratorExit):  # a coroutine being collected cannot await
        await leave(tickets)


async def leave(tickets: Sequence[Ticket], *, patient: bool = False) -> None:
    """Release, and wait for Redis to confirm. The release goes on whatever becomes of the wait."""
    for ticket in tickets:
        ticket.leave(patience=_RELEASE if patient and not ticket.loss else 0)
    for ticket in tickets:
        if ticket.leaving:
            await ticket.changed
            if ticket.leaving and ticket.granted and not ticket.loss:
                cause = ticket.session.link.trouble(ticket.key) or ticket.error
                log.warning("lock %r is not released yet, still trying: %s", ticket.name, cause)
