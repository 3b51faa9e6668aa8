"""Deliberate bugs, each a change to one line of the package. The simulation must catch them all.

When the package changes under a break, planting it fails: point it at the line's new form.
"""

import ast
import importlib
import inspect
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple

from aiolock._redis import script

from .world import simulate

SCRIPT = "the script"
TICKET = "_core.ticket"


class Break(NamedTuple):
    rule: str  # that it violates
    where: str  # SCRIPT, or a module of the package
    old: str
    new: str
    only: str = ""  # the kinds of claim and the faults that bring it out soonest

    def apply(self, source):
        count = source.count(self.old)
        if count != 1 and not (count and self.where == SCRIPT):  # It has some files twice.
            raise LookupError(f"a break is stale: {self.where} has {self.old!r} {count} times")
        return source.replace(self.old, self.new)


BREAKS = {
    "set_without_nx": Break("holder knows first", SCRIPT, "new, 'NX', ", "new, "),
    "one_permit_too_many": Break(
        "exclusion", SCRIPT, "limit = limit + 0,", "limit = limit + 1,", "semaphore"
    ),
    "renewal_does_nothing": Break(
        "holder knows first",
        SCRIPT,
        "call('PEXPIRE', name,",
        "call('EXISTS', name,",
        "lock long_holds script_flush",
    ),
    "name_expires_early": Break(
        "holder knows first", SCRIPT, "'%d', last.expiry)", "'%d', last.expiry - 300)", "lock"
    ),
    "fence_does_not_rise": Break(
        "fences", SCRIPT, "math.max(q.fence + 1, microseconds)", "q.fence", "lock"
    ),
    "newest_waiter_first": Break(
        "order", SCRIPT, "index == 'w' and t.fence", "index == 'w' and 9e15 - t.fence", "lock"
    ),
    "grant_renews_the_dead": Break(
        "order", SCRIPT, "'holding', t.expiry)", "'holding', now + t.ttl)", "lock"
    ),
    "closed_subscriber_unnoticed": Break(
        "order", SCRIPT, "'NUMSUB'", "'REFUSED'", "reader writer long_holds kill"
    ),
    "tombstone_misses": Break(
        "no orphans",
        SCRIPT,
        "(id, 'buried',",
        "(id .. '?', 'buried',",
        "lock late_request",
    ),
    "queue_never_expires": Break(
        "no residue",
        SCRIPT,
        "call('PEXPIREAT', q.key,",
        "call('EXISTS', q.key,",
        "lock late_request",
    ),
    "no_margin": Break(
        "holder knows first",
        TICKET,
        "valid_until = kept_until - self.claim.margin",
        "valid_until = kept_until",
    ),
    "lease_runs_from_reply": Break(
        "holder knows first",
        TICKET,
        "kept_until = sent + self.claim.ttl",
        "kept_until = now + self.claim.ttl",
        "lock freeze_before_reply",
    ),
    "push_starts_a_new_lease": Break(
        "holder knows first",
        TICKET,
        "_enter(place, state.kept_until)",
        "_enter(place, now + claim.ttl)",
        "lock",
    ),
    "lapsed_lease_comes_back": Break(
        "holder knows first",
        TICKET,
        "if now >= state.valid_until:  #",
        "if False:  #",
        "extend long_holds freeze_before_reply",
    ),
    "doubt_is_forgotten": Break(
        "no orphans",
        TICKET,
        "self._in_doubt |= in_doubt and",
        "self._in_doubt |= False and",
        "lock late_request",
    ),
    "waiter_never_withdraws": Break(
        "no orphans",
        TICKET,
        "return self._leave(_BUSY, now), None",
        "return self._finish(_BUSY)",
        "lock",
    ),
    "holder_never_renews": Break(
        "false alarm",
        TICKET,
        "return RENEW",
        "return CHECK",
        "lock long_holds script_flush",
    ),
    "min_hold_is_ignored": Break(
        "min_hold", TICKET, "REST if entered and", "REST if False and", "min_hold"
    ),
    "max_hold_is_ignored": Break(
        "max_hold", TICKET, "max_hold_ends = now + seconds", "max_hold_ends = inf", "max_hold"
    ),
    "block_is_not_cancelled": Break(
        "holder knows first",
        "_api.guard",
        'task.cancel("aiolock: the lease has ended")',
        "pass",
        "max_hold",
    ),
    "cancellation_keeps_the_ticket": Break(
        "no orphans", "_engine.acquire", "await withdraw([ticket], error)", "pass", "lock"
    ),
    "ticket_is_never_forgotten": Break(
        "no residue", "_engine.live_ticket", "session.tickets.pop(self.id, None)", "pass", "lock"
    ),
}
# Each turns off one protection against a Redis that forgets.
PROTECTIONS = {
    "no_grace_after_a_restart": Break(
        "exclusion",
        "_redis.grace",
        "if changed or self._interrupted_at > lately:",
        "if False:",
        "lock long_holds restart_empty",
    ),
    "no_grace_after_a_stale_restart": Break(
        "exclusion",
        "_redis.grace",
        "if identity is None or identity != memory.identity:",
        "if identity is None:",
        "try_acquire lock long_holds restart_stale",
    ),
    "no_grace_without_info": Break(
        "exclusion",
        "_redis.grace",
        "if identity is None or identity != memory.identity:",
        "if identity != memory.identity:",
        "lock long_holds restart_empty no_info",
    ),
    "no_grace_after_a_waiter_vanished": Break(
        "exclusion",
        "_engine.session",
        "self._name_grace[key] = now + grace",
        "pass",
        "lock long_holds flush",
    ),
    "holder_never_checks": Break(
        "told of a loss", "_engine.patrol", "ticket.check()", "pass", "extend long_holds flush"
    ),
    "unchecked_keys_grow_cold": Break(
        "holder knows first",
        "_engine.patrol",
        "ticket.check()",
        "pass",
        "extend long_holds evict allkeys_lru",
    ),
    "queue_is_not_pinned": Break(
        "holder knows first",
        "_redis.eviction",
        "else PINNED",
        "else BOTH_KEYS",
        "lock long_holds evict volatile",
    ),
    "nobody_sweeps": Break(
        "no residue",
        "_redis.sweeper",
        "for queue in queues:",
        "for queue in ():",
        "lock long_holds kill volatile",
    ),
}
BREAKS |= PROTECTIONS


def simulate_with(name, seed, *, only=(), trace=False):
    """Simulate a world with the break of that name, or with none."""
    if name is None:
        return simulate(seed, only=only, trace=trace)
    bug = BREAKS[name]
    only = only or bug.only.split()
    if bug.where == SCRIPT:
        source = script.SCRIPT.decode()
        return simulate(seed, only=only, trace=trace, script=bug.apply(source).encode())
    with _planted(bug):
        return simulate(seed, only=only, trace=trace)


@contextmanager
def _planted(bug):
    """Swap the code of the function with the line in it, so that all who imported it see that."""
    module = importlib.import_module(f"aiolock.{bug.where}")
    source = inspect.getsource(module)
    code = compile(bug.apply(source), module.__file__, "exec")
    line = source[: source.index(bug.old)].count("\n") + 1
    node, function = ast.parse(source), module
    while not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        node = next(child for child in node.body if child.lineno <= line <= child.end_lineno)
        function = vars(function)[node.name]
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == node.name)
    function = inspect.unwrap(getattr(function, "fget", function))
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original
