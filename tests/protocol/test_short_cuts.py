"""The short cuts for a contended name must be invisible, but for the work that they save."""

import random

import pytest

from .script import SOURCE, WHOLE, Request, Script, Terms

WAYS_IN = [  # To join.lua and hand_over.lua.
    "verb == 'wait' or verb == 'try' and value == 'aiolock:1 queued' then",
    "verb == 'release' and value == 'aiolock:1 queued' then",
]
SHARES = {
    "lock": [(WHOLE, WHOLE)],
    "read-write": [(WHOLE, WHOLE), (1, WHOLE)],
    "semaphore": [(1, 3)],
    "weights": [(1, 3), (1, 3), (2, 3), (1, 2)],
}


def play(script, shares):
    """Sends the same seeded requests to any script. Returns all that could be seen after each."""
    dice, tickets, seen = random.Random(0), [], []
    for n in range(500):
        if dice.random() < len(tickets) / 9:
            ticket = dice.choice([tickets[0], tickets[0], dice.choice(tickets)])
            verb = dice.choice(["release"] * 12 + ["wait", "try", "renew", "revoke", "bury"])
            if verb in ("release", "bury"):
                tickets.remove(ticket)
        else:
            terms = Terms(dice.choice([301, 1001, 3001]), 0, *dice.choice(shares))
            ticket = f"{dice.choice(['here'] * 9 + ['gone'])}.{n}", terms
            verb = dice.choice(["wait"] * 9 + ["try"])
            if verb == "wait":
                tickets.append(ticket)
        script.advance(dice.choice([0] * 5 + [2] * 44 + [400]))
        replies = script.send(Request("a", verb, *ticket), subscribed=dice.random() < 0.8)
        stored = script.redis.get("a"), script.redis.zrange("a~queue", 0, -1)
        expiries = script.expiry("a"), script.expiry("a~queue")
        seen.append((verb, ticket, replies, script.pushes(), stored, expiries))
    return seen


@pytest.mark.parametrize("protection", "-p")
@pytest.mark.parametrize("shares", SHARES.values(), ids=SHARES)
def test_they_do_just_what_the_general_case_does(server, shares, protection):
    without = SOURCE
    for way_in in WAYS_IN:
        assert without.count(way_in) == 1
        without = without.replace(way_in, "false then")
    with Script(server, without, protection) as general:
        expected = play(general, shares)
    with Script(server, SOURCE, protection) as script:
        for step, expected_step in zip(play(script, shares), expected, strict=True):
            assert step == expected_step
    pairs = zip(script.history, general.history, strict=True)
    assert sum(short.commands < long.commands for short, long in pairs) > 50


@pytest.mark.parametrize("waiters", [1, 2])
def test_a_hand_over_works_at_maxmemory(script, waiters):
    for n in range(1 + waiters):
        script.ask("wait", f"here.{n}", Terms(30_000, 0, WHOLE, WHOLE))
    script.redis.config_set("maxmemory", 1)
    assert script.send(Request("a", "release", "here.0", Terms(30_000, 0, WHOLE, WHOLE))) == [1]
    script.redis.config_set("maxmemory", 0)
    assert script.holders() == ["here.1"]


def test_a_try_on_a_name_that_has_become_data_is_refused_beside_a_queue(script):
    terms = Terms(30_000, 0, WHOLE, WHOLE)
    for n in range(2):
        script.ask("wait", f"here.{n}", terms)
    script.redis.delete("a")
    script.redis.hset("a", "field", "value")
    assert script.ask("try", "here.2", terms)[0] == "refused"


def test_a_release_is_refused_if_the_queue_is_a_strangers(script):
    script.redis.set("a", "aiolock:1 queued")
    script.redis.zadd("a~queue", {"whatever": 0})
    assert script.ask("release", "here.0", Terms(30_000, 0, WHOLE, WHOLE))[0] == "refused"
