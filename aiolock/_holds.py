"""Which task holds what: for `release()`, for nesting, and to refuse a wait on oneself."""

import asyncio
from collections.abc import Hashable
from time import monotonic
from typing import TYPE_CHECKING, Any

from ._errors import LockLostError
from ._options import WHOLE, Claim
from ._ticket import Ticket

if TYPE_CHECKING:
    from ._lease import Lease

Task = asyncio.Task[Any]

# Also what keeps a lease referenced, and so renewed, for as long as its owner runs.
_holds: dict[Task, dict[tuple[Hashable, bytes], dict["Lease", Ticket]]] = {}


def add(lease: "Lease") -> None:
    owner = lease._owner
    held = _holds.get(owner)
    if held is None:
        held = _holds[owner] = {}
        owner.add_done_callback(_holds.pop)
    for ticket in lease._tickets:
        held.setdefault((lease._store._origin, ticket.key), {})[lease] = ticket


def remove(lease: "Lease") -> None:
    held = _holds.get(lease._owner, {})
    for ticket in lease._tickets:
        where = (lease._store._origin, ticket.key)
        if leases := held.get(where):
            del leases[lease]
            if not leases:
                del held[where]


def of(owner: Task, origin: Hashable, key: bytes) -> dict["Lease", Ticket] | None:
    held = _holds.get(owner)
    return held.get((origin, key)) if held else None


def nest(own: dict["Lease", Ticket], claim: Claim, *, in_block: bool, waits: bool) -> Ticket | None:
    """Decide a claim on a name that its task holds: return a ticket to share, or None to queue."""
    if not (claim.reentrant or in_block):
        return None
    for lease, ticket in own.items():
        # Queued, a reader inside its own read could wait for a writer that waits for it.
        rereads = lease._in_block and _reads(claim) and _reads(ticket.claim)
        if rereads or (claim.reentrant and ticket.claim.weight >= claim.weight):
            if monotonic() < ticket.valid_until:
                return ticket
            if lease._in_block:
                raise LockLostError(ticket.name, ticket.lapse(), ticket.fence)
    lasting = {t for t in own.values() if t.claim.renew and monotonic() < t.valid_until}
    if waits and sum(ticket.claim.weight for ticket in lasting) + claim.weight > claim.limit:
        ticket = lasting.pop()
        advice = "pass reentrant=True to nest it"
        if ticket.claim.weight < claim.weight:
            advice = "a hold cannot be upgraded, so leave it first"
        raise RuntimeError(
            f"this task already holds lock {ticket.name!r} and would wait for itself; {advice}"
        )
    return None


def _reads(claim: Claim) -> bool:
    return claim.weight < claim.limit == WHOLE
