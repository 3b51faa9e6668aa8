"""What the model leaves out: closed subscribers, step limits, bad keys, the instant of expiry."""

import pytest

from aiolock._options import WHOLE

from .script import Request, Script, Terms

MUTEX, READER = Terms(30_000, 0, WHOLE, WHOLE), Terms(30_000, 0, 1, WHOLE)


@pytest.fixture
def script(server):
    with Script(server) as script:
        yield script


def ask(script, verb, id, terms=MUTEX, **settings):
    script.advance(1)
    return script.send(Request("a", verb, id, terms), **settings)[0]


def holders(script):
    return [record.id for record in script.inspect("a")[0] if record.state == "holding"]


def test_waiters_that_hung_up_share_one_pause(script):
    ask(script, "wait", "here.0")
    for n in range(20):
        ask(script, "wait", f"gone{n}.0")
    ask(script, "wait", "here.1")
    ask(script, "release", "here.0")
    assert script.pushes() == [["here.1"]]
    _, _, _, retry, _ = ask(script, "wait", "here.1")
    assert 0 < retry <= 2000
    script.advance(retry)
    ask(script, "wait", "here.1")
    assert holders(script) == ["here.1"]


def test_a_waiter_that_speaks_up_in_the_pause_keeps_its_turn(script):
    for id in ("here.0", "gone.0", "here.1"):
        ask(script, "wait", id)
    ask(script, "release", "here.0")
    ask(script, "wait", "gone.0", subscribed=False)
    assert holders(script) == ["gone.0"]


def test_a_waiter_that_only_polls_is_not_taken_for_dead(script):
    ask(script, "wait", "here.0")
    ask(script, "wait", "gone.0", subscribed=False)
    ask(script, "release", "here.0")
    assert holders(script) == ["gone.0"]


def test_a_crowd_of_readers_is_let_in_by_pushes_alone(script):
    ask(script, "wait", "here.writer")
    readers = [f"here.{n}" for n in range(350)]
    script.send(*[Request("a", "wait", id, READER) for id in readers])
    ask(script, "release", "here.writer")
    granted = []
    while pushes := script.pushes():
        for id, *grant in pushes:
            if grant or isinstance(ask(script, "wait", id, READER), int):
                granted.append(id)
    assert sorted(granted) == sorted(holders(script)) == sorted(readers)


@pytest.mark.parametrize("contended", [False, True])
def test_nobody_enters_before_the_instant_of_expiry(script, contended):
    fence = ask(script, "wait", "here.0")
    expiry = script.now + MUTEX.ttl
    if contended:
        ask(script, "wait", "here.1")
    script.advance(expiry - script.now - 2)
    assert ask(script, "wait", "here.1")[0] == "waiting"
    ask(script, "wait", "here.1")  # in that instant, either answer is right
    assert ask(script, "wait", "here.1") > fence
    assert ask(script, "renew", "here.0") == ["lost", "removed"]


def test_a_key_that_holds_data_fails_only_its_own_request(script):
    script.redis.rpush("data", "precious")
    replies = script.send(*[Request(name, "wait", "here.0", MUTEX) for name in ("a", "data", "b")])
    assert [type(reply) for reply in replies] == [int, list, int]
    assert replies[1][0] == "error"
    assert script.redis.lrange("data", 0, -1) == ["precious"]
    assert sorted(script.redis.keys()) == ["a", "b", "data"]
