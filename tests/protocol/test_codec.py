"""Calls of the script are framed by hand, and must be just what hiredis would send."""

from types import SimpleNamespace

import hiredis
from hypothesis import given, settings
from hypothesis import strategies as st

from aiolock._redis.codec import encode
from aiolock._redis.script import SCRIPT, SCRIPT_HASH

WORD = st.binary() | st.sampled_from([b"\r\n", b"$3\r\n", b"%b %d", b"x" * 100_000])
REQUESTS = st.lists(st.tuples(WORD, WORD, WORD, WORD, WORD), min_size=1, max_size=12)


@settings(derandomize=True, database=None, deadline=None)
@given(REQUESTS, st.booleans(), st.booleans())
def test_any_bytes_are_framed_as_hiredis_frames_them(rows, cached, name_only):
    requests = [
        (SimpleNamespace(key=key, queue=queue, id=id, terms=terms), verb)
        for key, queue, verb, id, terms in rows
    ]
    keys = [key for row in rows for key in row[:2]]
    arguments = [argument for row in rows for argument in row[2:]]
    script = (b"EVALSHA", SCRIPT_HASH) if cached and not name_only else (b"EVAL", SCRIPT)
    command = (*script, 1 if name_only else len(keys), *keys, *arguments, b"1-")
    sent = encode(requests, cached=cached, flags=b"1-", name_only=name_only)
    assert sent == hiredis.pack_command(command)
