"""A scenario for each race of the ticket's state machine, on a clock that the test sets."""

from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiolock._core import outcomes, states
from aiolock._core.ticket import NOTHING, Ticket
from aiolock._model.errors import LossReason
from aiolock._model.messages import (
    BURY,
    RELEASE,
    RENEW,
    TRY,
    WAIT,
    Gone,
    Refused,
    Waiting,
)
from aiolock._model.options import WHOLE, make_claim

DOWN = ConnectionError("down")
REMOVED = Gone(LossReason.REMOVED)


def requesting(verb=WAIT, deadline=60, **options):
    return Ticket(make_claim(WHOLE, WHOLE, options), verb, deadline, 0)


def queued(**options):
    ticket = requesting(**options)
    assert ticket.reply(WAIT, Waiting(7, 30, 1), 0, 0.1) == NOTHING
    return ticket


def held(**options):
    ticket = requesting(**options)
    assert ticket.reply(WAIT, 7, 0, 0.1) == (None, outcomes.GRANTED)
    assert ticket.state.fence == 7
    return ticket


def test_a_lease_runs_from_when_its_request_was_sent():
    ticket = held()
    assert ticket.timer(ticket.alarm, None) == (RENEW, None)
    ticket.reply(RENEW, 7, 10, 12)
    assert ticket.state.valid_until == 10 + 30 - ticket.claim.margin


def test_a_renewal_that_is_confirmed_after_the_lapse_does_not_revive_the_lease():
    ticket = held()
    ticket.timer(10, None)
    assert ticket.reply(RENEW, 7, 10, 29)[1].reason == "expired"
    assert ticket.state.valid_until == 0


def test_a_pushed_grant_is_valid_from_what_the_waiter_last_confirmed():
    ticket = queued()
    assert ticket.push(7, 5) == (None, outcomes.GRANTED)
    assert ticket.state.fence == 7
    assert ticket.state.valid_until == 30 - ticket.claim.margin


@pytest.mark.parametrize(
    ("place", "now", "options"),
    [(6, 1, {}), (7, 11, {}), (7, 1, {"renew": False}), (7, 1, {"min_hold": 5})],
)
def test_any_other_push_only_makes_the_waiter_ask(place, now, options):
    assert queued(**options).push(place, now) == (WAIT, None)


def test_a_push_that_overtakes_the_first_reply_is_asked_about_after_it():
    ticket = requesting()
    assert ticket.push(7, 0.1) == NOTHING
    assert ticket.reply(WAIT, Waiting(7, 30, 1), 0, 0.2) == (WAIT, None)


def test_the_reply_to_a_poll_that_a_grant_overtook_is_no_loss():
    ticket = queued()
    ticket.ask(0.9)
    ticket.push(7, 1)
    assert ticket.reply(WAIT, Waiting(7, 30, 1), 0.9, 1.1) == NOTHING
    assert type(ticket.state) is states.Held


@pytest.mark.parametrize("answered", [True, False])
def test_busy_takes_an_answer_to_the_withdrawal(answered):
    ticket = queued(deadline=5)
    assert ticket.timer(5, None) == (RELEASE, None)
    if answered:
        assert ticket.reply(RELEASE, 1, 5, 5.01) == (None, outcomes.Busy())
    else:
        assert ticket.timer(ticket.alarm, DOWN) == (None, outcomes.Unavailable(DOWN))


def test_an_acquire_in_doubt_leaves_a_tombstone_even_after_a_refusal():
    ticket = requesting(TRY, 0)
    assert ticket.disconnect(TRY, 1, in_doubt=True) == (TRY, None)
    assert ticket.reply(TRY, Refused(), 0.1, 0.2) == (BURY, None)


def test_an_acquire_that_was_never_sent_needs_no_release():
    ticket = requesting()
    ticket.release(1, entered=False)
    assert ticket.disconnect(WAIT, 1, in_doubt=False) == (None, outcomes.Released())
    assert ticket.disconnect(RELEASE, 1, in_doubt=False) == NOTHING


def test_a_grant_that_arrives_behind_the_cancellation_is_released_until_that_works():
    ticket = requesting()
    ticket.release(1, entered=False)
    ticket.reply(WAIT, 7, 0, 1.1)
    ticket.reply(RELEASE, DOWN, 1, 1.1)
    assert ticket.timer(2, None)[0] == RELEASE


@pytest.mark.parametrize("resent", [True, False])
def test_a_release_that_finds_nothing_is_a_loss_unless_its_own_copy_came_first(resent):
    ticket = held()
    ticket.release(1, 2)
    if resent:
        ticket.disconnect(RELEASE, 1, in_doubt=True)
    _, outcome = ticket.reply(RELEASE, REMOVED, 1, 1.1)
    assert type(outcome) is (outcomes.Released if resent else outcomes.Lost)


def test_a_blocked_loop_uses_up_no_overtime():
    ticket = requesting(TRY, 0)
    assert [ticket.timer(now, None) for now in (5, 10, 15)] == [NOTHING] * 3


def test_a_lapsed_ticket_is_released_even_if_its_owner_stays():
    """An extension whose reply never came may be keeping the name."""
    ticket = held(renew=False)
    assert ticket.timer(ticket.alarm, None)[1].reason == "expired"
    assert ticket.timer(ticket.alarm, None) == (RELEASE, None)


def test_a_revoked_ticket_waits_for_its_owner_for_as_long_as_it_was_extended():
    ticket = held()
    ticket.extended(7, 3600, 1)
    ticket.reply(RENEW, Gone(LossReason.REVOKED), 10, 10)
    assert ticket.timer(3000, None) == NOTHING
    assert ticket.release(3000) == (RELEASE, None)


TRANSITIONS = {
    "Requesting": {"Queued", "Held", "Releasing", "Done"},
    "Queued": {"Held", "Releasing"},
    "Held": {"Lost", "Releasing"},
    "Lost": {"Releasing"},
    "Releasing": {"Done"},
    "Done": set(),
}
REPLIES = [7, 8, Waiting(7, 1, 1), Waiting(8, 1, 1), Refused(), REMOVED, DOWN]
INPUTS = st.sampled_from(["timer", "push", "ask", "release", "disconnect", *REPLIES])


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(st.lists(st.tuples(INPUTS, st.sampled_from([0, 0.1, 4, 11])), max_size=20))
def test_any_inputs_follow_the_diagram_and_a_silent_redis_ends_every_ticket(inputs):
    ticket, now, in_flight = requesting(), 0, [(WAIT, 0)]
    for event, pause in inputs:
        before, now, verb = type(ticket.state).__name__, now + pause, None
        if event == "timer":
            verb, _ = ticket.timer(now, None)
            assert ticket.alarm > now
        elif event == "push":
            verb, _ = ticket.push(7, now)
        elif event == "ask":
            verb, _ = ticket.ask(now)
        elif event == "release":
            verb, _ = ticket.release(now)
        elif in_flight and event == "disconnect":
            verb, _ = ticket.disconnect(in_flight.pop(0)[0], now, in_doubt=True)
        elif in_flight:
            asked, sent = in_flight.pop(0)
            verb, _ = ticket.reply(asked, event, sent, now)
        in_flight += [(verb, now)] * bool(verb)
        assert type(ticket.state).__name__ in TRANSITIONS[before] | {before}
    for _ in range(10):
        if ticket.alarm < inf:
            ticket.timer(now := max(now, ticket.alarm), DOWN)
    assert type(ticket.state) is states.Done
