"""The guarantees of docs/guarantees.md, judged from public leases and from what Redis stores.

Safety is checked after every turn of a loop and every script call, whatever the faults. That
things happen in time is checked by a frequent audit, for the processes that no fault troubles.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import hiredis

from . import losses, records

WHOLE = 10**12  # the weight of an exclusive ticket
AUDIT_EVERY = 0.1
ROUNDING = 0.003  # Redis keeps milliseconds
RECOVERY = 0.6  # for a process to reconnect and resend after a fault
ONE_POLL = 0.8  # the longest pause between polls, a round trip and an audit
CLOSED_SUBSCRIBERS = 2.0  # what guarantee 4 allows for them
TO_TELL = 1.0  # for a holder to hear that Redis has forgotten it
TO_CANCEL = 0.02  # for a running loop to cancel a block whose lease has ended


@dataclass(eq=False)
class Claim:
    """One attempt at a lock. Its label is in all that Redis stores of it."""

    label: str
    process: object
    names: list[str]
    weight: int
    limit: int
    options: dict
    started: float
    adopts: int = 0  # the fence that it takes over
    lease: object = None
    fences: dict = field(default_factory=dict)
    entered: float = math.inf
    valid_until: float = 0.0
    guarded: bool = False  # in a block that a loss must cancel
    detached: bool = False
    ended: float = math.inf
    losses: dict = field(default_factory=dict)  # the last that took its ticket, by name
    unrecorded_since: float = math.inf


@dataclass(eq=False)
class Name:
    """What is known of one name."""

    key: bytes
    queue: bytes = b""
    records: dict = field(default_factory=dict)
    arrivals: dict = field(default_factory=dict)  # the script call that queued each waiter
    last_seen: dict = field(default_factory=dict)  # when Redis last had each ticket, by id
    stragglers: set = field(default_factory=set)  # tickets that no tombstone kept out
    blocked_until: float = 0.0  # by a holder whose record was evicted
    tombstones_lost_at: float = 0.0
    lost_at: float = 0.0  # when Redis last forgot any of it
    inside: list = field(default_factory=list)  # claims with a lease
    last_fence: int = 0
    kept_until: float = 0.0  # by min_hold
    last_used: float = 0.0
    stall: tuple = (None, 0.0, 0.0)  # a waiter whose turn it is, since when, and how long may pass


class Checker:
    def __init__(self, scheduler, server, longest):
        self.acquisitions = 0
        self.script_calls = 0
        self._scheduler = scheduler
        self._server = server
        self._longest = longest  # of all ttls and min_holds
        self._fail = scheduler.fail
        self._claims = {}
        self._names = {}
        self._inside = defaultdict(list)  # by process
        self._last_heard = {}  # by process
        self._shaken_until = 0.0  # the end of the last fault that struck every process
        self._unsettled = defaultdict(float)  # by process: its first call after its last fault
        server.after_script = self._after_script
        self._audit()

    # What the workload reports

    def begin(self, claim):
        self._claims[claim.label] = claim
        for name in claim.names:
            if name not in self._names:
                self._names[name] = Name(name.encode())

    def enter(self, claim, lease):
        now = self._scheduler.now
        self.acquisitions += 1
        claim.lease, claim.entered, claim.valid_until = lease, now, now + lease.remaining
        claim.fences = {str(name): fence for name, fence in lease.fences.items()}
        self._scheduler.note(claim.process.name, f"{claim.label} enters with {claim.fences}")
        if not lease.valid:
            self._fail("holder knows first", f"{claim.label} entered with an invalid lease")
        for text, fence in claim.fences.items():
            name = self._names[text]
            rivals = [other for other in name.inside if other.lease.valid]
            inside = [claim, *rivals]
            counted = [c for c in inside if not losses.is_out_of_reach(c, text, inside, now)]
            if claim in counted and sum(each.weight for each in counted) > claim.limit:
                labels = [other.label for other in rivals]
                self._fail("exclusion", f"{claim.label} entered {text} beside {labels}")
            forgotten = text in claim.losses
            if now < name.kept_until - ROUNDING and not forgotten:
                self._fail("min_hold", f"{claim.label} entered {text} while it was to be kept")
            # A fence from before a loss may be used late, which is when a resource refuses it.
            if claim.weight == WHOLE and records.time_of(fence) > name.lost_at:
                if fence <= name.last_fence and not fence == name.last_fence == claim.adopts:
                    self._fail("fences", f"{claim.label} got {fence} after {name.last_fence}")
                name.last_fence = fence
                name.kept_until = claim.started + claim.options.get("min_hold", 0)
            name.inside.append(claim)
        self._inside[claim.process].append(claim)
        self._check_backed(claim)

    def leave(self, claim):
        """The claim's task is about to give up its lease."""
        self._check_lease(claim)
        self._scheduler.note(claim.process.name, f"{claim.label} leaves")
        claim.lease = None
        self._inside[claim.process].remove(claim)
        for name in claim.fences:
            self._names[name].inside.remove(claim)

    def is_calm(self, process, since):
        """Whether nothing has troubled the process from `since` on."""
        return max(process.troubled_until, self._shaken_until) + RECOVERY < since

    def may_be_in_grace(self, claim):
        """Whether its process has lately had reason to think that Redis forgot."""
        had_sign = self._shaken_until or not self._server.has_info or claim.process.doubts_identity
        return had_sign and claim.started < self._unsettled[claim.process] + losses.GRACE + RECOVERY

    # What the faults report

    def forgot(self, kind, downtime=0.0):
        """Redis has just lost keys, or gone back to older ones."""
        now = self._scheduler.now
        self._server.read_clock()
        for text, name in self._names.items():
            before, name.records = name.records, records.read(self._server, name.key, name.queue)
            gone = [r for r in before.values() if r.expiry > now and r != name.records.get(r.id)]
            waiters = frozenset(record.label for record in gone if record.waits)
            loss = losses.Loss(kind, now + downtime, waiters)
            for record in gone:
                claim = self._claims[record.label]
                if kind != losses.EVICTION or self._may_be_evicted(record, claim):
                    claim.losses[text] = loss
                    name.lost_at, name.kept_until = now, 0.0
                    self._shaken_until = max(self._shaken_until, now + ONE_POLL)
            name.last_seen.update(dict.fromkeys(before, now))
            if not self._server.peek(name.queue) and self._server.peek(name.key) == records.QUEUED:
                name.blocked_until = self._server.expiries[name.key] / 1000 - records.EPOCH
            name.tombstones_lost_at = now
            if kind == losses.RESTART:  # What a snapshot brings back, nobody knows to withdraw.
                name.lost_at, name.kept_until, name.last_used = now, 0.0, now
                name.stragglers.update(name.records)
                for record in name.records.values():
                    name.arrivals[record.id] = record.fence - 2**62
            for claim in name.inside:
                self._check_backed(claim)
        if kind != losses.EVICTION:
            self._shaken_until = max(self._shaken_until, now + downtime + ONE_POLL)

    def _may_be_evicted(self, record, claim):
        """Under allkeys-lru, a hold is safe only while its process is there to check it."""
        unattended = claim.ended < math.inf or losses.is_cut_off(claim.process, self._scheduler.now)
        return record.waits or (self._server.policy == "allkeys-lru" and unattended)

    # After every step

    def after_turn(self, process):
        for claim in self._inside[process]:
            self._check_lease(claim)

    def _check_lease(self, claim):
        now, remaining = self._scheduler.now, claim.lease.remaining
        if not remaining:
            claim.valid_until = min(claim.valid_until, now)
        elif now > claim.valid_until + 1e-9:
            self._fail("holder knows first", f"the lease of {claim.label} lapsed and came back")
        elif abs(now + remaining - claim.valid_until) > 1e-9:
            claim.valid_until = now + remaining
            self._check_backed(claim)

    def _check_backed(self, claim):
        """Redis must keep others out until the lease would lapse, and its block be cancelled."""
        if claim.valid_until <= self._scheduler.now:
            return
        if claim.valid_until > claim.entered + claim.options.get("max_hold", math.inf) + 1e-9:
            self._fail("max_hold", f"the lease of {claim.label} outlasts it")
        stopped_by = claim.valid_until + TO_CANCEL
        for name, fence in claim.fences.items():
            if name in claim.losses:
                continue
            for record in self._names[name].records.values():
                if record.fence == fence and record.holds and record.expiry > stopped_by:
                    break
            else:
                detail = f"the lease of {claim.label} does not end before its hold on {name}"
                self._fail("holder knows first", detail)

    def _after_script(self, process, keys, arguments, reply):
        if not self.is_calm(process, self._last_heard.get(process, 0)):
            self._unsettled[process] = self._scheduler.now
        self._last_heard[process] = self._scheduler.now
        if self._scheduler.trace is not None:
            self._scheduler.note("redis", f"{process.name}: {_describe(keys, arguments, reply)}")
        if b"$5\r\nerror\r\n" in reply or reply.startswith(b"-"):
            self._fail("crash", f"the script failed: {_describe(keys, arguments, reply)}")
        self.script_calls += 1
        for key, queue in dict(zip(keys[::2], keys[1::2], strict=True)).items():
            name = self._names[key.decode()]
            name.queue, name.last_used = queue, self._scheduler.now
            before, name.records = name.records, records.read(self._server, key, queue)
            if name.records != before:
                self._check_change(name, before)

    def _check_change(self, name, before):
        now = self._scheduler.now
        if self._scheduler.trace is not None:
            tickets = [f"{r.label} {r.state} {r.expiry - now:.3f}s" for r in name.records.values()]
            self._scheduler.note("", f"  {name.key.decode()} = [{', '.join(tickets)}]")
        for claim in name.inside:
            self._check_backed(claim)
        for record in name.records.values():
            old = before.get(record.id)
            if record is old:
                continue
            claim = self._claims[record.label]
            if record.expiry > self._last_heard[claim.process] + record.lasts + ROUNDING:
                self._fail("order", f"{record.label} can block for over a ttl since it was heard")
            if not old or old.fence != record.fence:
                if record.id in name.arrivals and self._is_waiting_calmly(record):
                    self._fail("order", f"{record.label} lost its place")
                name.arrivals[record.id] = self.script_calls
            # A tombstone lasts a ttl. A request that is later still blocks until it expires.
            buried = name.last_seen.get(record.id, claim.started)
            unburied = (
                now > buried + record.lasts - ROUNDING or name.tombstones_lost_at > claim.started
            )
            if not old and claim.ended < now and unburied:
                name.stragglers.add(record.id)
        name.last_seen.update(dict.fromkeys(before, now))
        for record in name.records.values():
            if record.holds and record is not before.get(record.id):
                self._check_turn(name, record, before)

    def _check_turn(self, name, holder, before):
        was = [old for old in before.values() if old.fence == holder.fence]
        if any(old.holds for old in was):
            return  # it is renewed, adopted or kept by min_hold
        # A waiter can be granted, and adopted under a new id, in one call.
        arrived = name.arrivals[was[0].id if was else holder.id]
        for other in name.records.values():
            earlier = name.arrivals[other.id] < arrived
            if other.waits and earlier and other.expiry > self._scheduler.now:
                self._fail("order", f"{holder.label} was served before {other.label}")

    def _is_waiting_calmly(self, record):
        claim = self._claims[record.label]
        return claim.ended == math.inf and self.is_calm(claim.process, claim.started)

    # The audit

    def _audit(self):
        now = self._scheduler.now
        self._scheduler.after(AUDIT_EVERY, self._audit)
        self._server.read_clock()
        for name in self._names.values():
            live = [record for record in name.records.values() if record.expiry > now]
            for record in live:
                self._check_wanted(name, record)
            self._check_progress(name, live if now > name.blocked_until else [])
            for claim in name.inside:
                self._check_block(claim)
                if claim.losses:
                    self._check_told(claim)
            unused = now > name.last_used + self._longest + ROUNDING
            if unused:
                self._check_cleared(name)

    def _check_cleared(self, name):
        """Only a holder's record may outlast its expiry, until the sweep that ends each world."""
        server = self._server
        pinned = server.policy.startswith("volatile-") or not server.has_info
        awaits_sweep = pinned and any(record.holds for record in name.records.values())
        if server.peek(name.key) or (server.peek(name.queue) and not awaits_sweep):
            self._fail("no residue", f"Redis still has a key of {name.key.decode()}")

    def _check_told(self, claim):
        now = self._scheduler.now
        recorded = all(
            any(
                r.holds and r.fence == fence and r.expiry > now
                for r in self._names[n].records.values()
            )
            for n, fence in claim.fences.items()
        )
        if recorded or not claim.lease.valid or now < self._server.started:
            claim.unrecorded_since = math.inf
        else:
            claim.unrecorded_since = min(claim.unrecorded_since, now)
        if now > max(claim.unrecorded_since, claim.process.troubled_until) + TO_TELL:
            self._fail("told of a loss", f"{claim.label} does not know that Redis forgot it")

    def _check_wanted(self, name, record):
        claim, now = self._claims[record.label], self._scheduler.now
        kept = claim.detached or (record.state == "ending" and claim.fences)
        since = max(claim.ended, claim.process.troubled_until, self._server.started)
        if now > since + RECOVERY and not kept and record.id not in name.stragglers:
            self._fail("no orphans", f"{claim.label} is still {record.state} {name.key.decode()}")

    def _check_block(self, claim):
        now, process = self._scheduler.now, claim.process
        if claim.guarded and now > max(claim.valid_until, process.frozen_until) + TO_CANCEL:
            self._fail("holder knows first", f"the block of {claim.label} outlives its lease")

    def _check_progress(self, name, live):
        """The first waiter that nothing troubles is served once only the dead are in its way."""
        now, used, allowed = self._scheduler.now, 0, ONE_POLL
        (waiter, since, allowed_before), name.stall = name.stall, (None, 0.0, 0.0)
        for record in live:
            if record.holds:
                used += record.weight
        for record in live:
            process = self._claims[record.label].process
            if not record.waits:
                continue
            if record.id in name.stragglers and self._claims[record.label].ended < now:
                return
            if process.killed and record.state == "listening" and not self._listens(record):
                allowed = CLOSED_SUBSCRIBERS
                since = max(since, self._last_heard[process])
                continue
            if self.is_calm(process, now) and used + record.weight <= record.limit:
                if waiter != record.id:
                    since, allowed_before = now, 0
                name.stall = (record.id, since, max(allowed, allowed_before))
                if now > since + name.stall[2]:
                    detail = f"{name.key.decode()} has had room for {now - since:.1f} s"
                    self._fail("order", f"{record.label} still waits, though {detail}")
            return

    def _listens(self, record):
        return bool(self._server.subscribers[b"aiolock:" + record.id.partition(".")[0].encode()])


def _describe(keys, arguments, reply):
    """A script call in a line: each request's verb, name, label and id, then the replies."""
    parser = hiredis.Reader(encoding="utf-8")
    parser.feed(reply)
    requests = [
        b"%b %b %b (%b)" % (verb, name, terms.rpartition(b" ")[2], id)
        for name, verb, id, terms in zip(keys[::2], *[iter(arguments)] * 3, strict=False)
    ]
    return f"{b'; '.join(requests).decode()} -> {parser.gets()}"
