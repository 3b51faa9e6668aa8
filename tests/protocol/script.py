"""The real script on a real server, by a clock that moves only when told to."""

import contextlib
from dataclasses import dataclass

import redis

from aiolock._redis.codec import decode
from aiolock._redis.script import SCRIPT
from tests.support.servers import wait_for

SOURCE = SCRIPT.decode()
WHOLE = 10**12

# Far ahead, so that Redis never expires a key by itself. `Script.advance` does it instead.
START = 4_000_000_000_000

# Stands in for `redis`, and turns every use of the server's clock into a use of ours.
# It also counts the commands, and the entries of queues that they return.
PRELUDE = """
local commands, entries = 0, 0
local redis = (function(real, now)
  local function real_expiry(key)
    if real.REDIS_VERSION then return real.call('PEXPIRETIME', key) end
    while true do -- Redis 6 has no such command.
      local before, left, after = real.call('TIME'), real.call('PTTL', key), real.call('TIME')
      local time = after[1] * 1000 + math.floor(after[2] / 1000)
      if left < 0 then return left end
      if time == before[1] * 1000 + math.floor(before[2] / 1000) then return time + left end
    end
  end
  local function timed(run)
    return function(...)
      local words = {...}
      commands = commands + 1
      if words[1] == 'TIME' then
        return {tostring(math.floor(now / 1000)), tostring(now % 1000 * 1000)}
      elseif words[1] == 'PTTL' or words[1] == 'PEXPIRETIME' then
        local expiry = real_expiry(words[2])
        return (expiry < 0 or words[1] == 'PEXPIRETIME') and expiry or expiry - now
      end
      for i, word in ipairs(words) do
        if word == 'PX' or word == 'PEXPIRE' then
          local at = word == 'PX' and i + 1 or 3
          words[i], words[at] = word .. 'AT', string.format('%d', now + words[at])
        end
      end
      local reply = run(unpack(words))
      if words[1]:find('^Z.*RANGE') and type(reply) == 'table' then entries = entries + #reply end
      return reply
    end
  end
  return setmetatable({call = timed(real.call), pcall = timed(real.pcall)}, {__index = real})
end)(redis, tonumber(table.remove(ARGV)))
"""


@dataclass(frozen=True)
class Terms:
    ttl: int
    min_hold: int
    weight: int
    limit: int

    def __str__(self):
        return f"{self.ttl} {self.min_hold} {self.weight} {self.limit} 1 host label"


@dataclass(frozen=True)
class Request:
    name: str
    verb: str
    id: str
    terms: Terms


@dataclass(frozen=True)
class Record:
    """A ticket as `inspect` reports it."""

    id: str
    state: str
    fence: int
    since: int
    expiry: int


@dataclass(frozen=True)
class Work:
    """What one call did."""

    commands: int
    entries: int


class Script(contextlib.AbstractContextManager):
    """Hears what is published to the tickets whose ids start with "here."."""

    def __init__(self, server, source=SOURCE, protection="-"):
        self.protection = protection
        self.redis = redis.Redis(unix_socket_path=server.socket, decode_responses=True, protocol=2)
        self.expiry = server.expiry
        self._sha = self.redis.script_load(
            f"{PRELUDE}local replies = (function() {source} end)()\n"
            "return {replies, commands, entries}"
        )
        self._subscriber = self.redis.pubsub()
        self._subscriber.subscribe("aiolock:here")
        self.reset()

    def __exit__(self, *_):
        self._subscriber.close()
        self.redis.close()

    def reset(self):
        self.now = START
        self.history, self._pushes_in_replies = [], []
        self.redis.flushall()
        self.pushes()

    def advance(self, milliseconds):
        self.now += milliseconds
        for key in self.redis.keys():
            if 0 <= self.expiry(key) < self.now:
                self.redis.delete(key)

    def send(self, *requests, subscribed=True):
        keys = [key for r in requests for key in (r.name, f"{r.name}~queue")]
        words = [word for r in requests for word in (r.verb, r.id, str(r.terms))]
        arguments = [*keys, *words, f"{subscribed:d}{self.protection}", self.now]
        replies, *work = self.redis.evalsha(self._sha, len(keys), *arguments)
        self.history.append(Work(*work))
        replies = replies if len(requests) > 1 else [replies]
        return [self._read(*each) for each in zip(requests, replies, strict=True)]

    def _read(self, request, reply):
        if type(reply) is str and request.verb == "release":
            assert reply.partition(".")[0] == request.id.partition(".")[0]
            self._pushes_in_replies += [reply.split()] * reply.startswith("here.")
            return 1
        if type(reply) is str:
            waiting = decode(reply.encode())
            return ["waiting", waiting.place, round(waiting.retry * 1000), waiting.blocker]
        # The contract suite checks whom a refusal names.
        return reply[:1] if type(reply) is list and reply[0] == "busy" else reply

    def ask(self, verb, id, terms, **settings):
        """One request on the name "a", a millisecond from now."""
        self.advance(1)
        return self.send(Request("a", verb, id, terms), **settings)[0]

    @property
    def work(self):
        return self.history[-1]

    @contextlib.contextmanager
    def subscribed(self, process):
        with self.redis.pubsub() as subscriber:
            subscriber.subscribe(f"aiolock:{process}")
            assert subscriber.get_message(timeout=10)["type"] == "subscribe"
            yield
        wait_for(lambda: self.redis.pubsub_numsub(f"aiolock:{process}")[0][1] == 0)

    def holders(self, name="a"):
        return [record.id for record in self.inspect(name)[0] if record.state == "holding"]

    def inspect(self, name):
        """The tickets that have not expired, and whether the key is a stranger's."""
        [[_, _, foreign, *lines]] = self.send(Request(name, "inspect", "", ""))
        rows = [line.split()[:5] for line in lines]
        records = [Record(id, state, *map(int, numbers)) for id, state, *numbers in rows]
        return [record for record in records if record.expiry > self.now], foreign != -2

    def pushes(self):
        """What was pushed since the last call, each split into words."""
        self._subscriber.ping()
        heard, self._pushes_in_replies = self._pushes_in_replies, []
        while (message := self._subscriber.get_message(timeout=10))["type"] != "pong":
            if message["type"] == "message":
                heard.append(message["data"].split())
        return heard
