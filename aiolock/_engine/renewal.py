"""What a holder asks of its tickets by hand: to last longer, or to let readers in."""

from collections.abc import Sequence

from .._model import timing
from .._model.errors import LockUnavailableError, unavailable
from .._model.messages import DOWNGRADE, EXTEND, RENEW
from .._model.options import Claim, milliseconds
from .backend import Backend, call_all
from .live_ticket import LOOP_CLOSED, LiveTicket


async def renew(tickets: Sequence[LiveTicket]) -> None:
    """Renew now, or raise LockUnavailableError. A loss shows in the tickets."""
    await _ask(tickets, RENEW, tickets[0].claim.ttl)


async def extend(backend: Backend, tickets: Sequence[LiveTicket], valid_for: float) -> None:
    """Like `renew`, and the lease is then valid for at least `valid_for` from now."""
    claim = tickets[0].claim
    if claim.max_hold:
        valid_for = min(valid_for, claim.max_hold)
    kept_for = valid_for + claim.margin
    asked = kept_for * (1 + timing.CLOCK_DRIFT)
    backend.check_length(asked)
    await _ask(tickets, EXTEND + b"%d" % milliseconds(asked), kept_for)


async def downgrade(tickets: Sequence[LiveTicket], reader: Claim) -> None:
    """They are readers from now on, even if this raises: Redis may have run it unheard."""
    for ticket in tickets:
        ticket.become(reader)
    await _ask(tickets, DOWNGRADE, 0)


async def _ask(tickets: Sequence[LiveTicket], verb: bytes, kept_for: float) -> None:
    session = tickets[0].session
    if session.is_closed():
        raise LockUnavailableError(tickets[0].name, detail=LOOP_CLOSED)
    calls = await call_all(session, verb, [(t.address, t.id, t.terms) for t in tickets])
    for ticket, call in zip(tickets, calls, strict=True):
        if isinstance(reply := call.reply.result(), Exception):
            raise unavailable(ticket.name, reply)
        ticket.extended(reply, call.sent + (ticket.claim.ttl if verb is RENEW else kept_for))
