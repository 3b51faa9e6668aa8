"""The real script on a real server, by a clock that moves only when told to."""

import contextlib
from dataclasses import dataclass

import redis

from aiolock._redis.protocol import SCRIPT

# Far ahead, so that Redis never expires a key by itself. `Script.advance` does it instead.
START = 4_000_000_000_000

# Stands in for `redis`, and turns every use of the server's clock into a use of ours.
PRELUDE = """
local redis = (function(real, now)
  local function timed(run)
    return function(...)
      local words = {...}
      if words[1] == 'TIME' then
        return {tostring(math.floor(now / 1000)), tostring(now % 1000 * 1000)}
      elseif words[1] == 'PTTL' then
        local expiry = run('PEXPIRETIME', words[2])
        return expiry < 0 and expiry or expiry - now
      end
      for i, word in ipairs(words) do
        if word == 'PX' or word == 'PEXPIRE' then
          local at = word == 'PX' and i + 1 or 3
          words[i], words[at] = word .. 'AT', string.format('%d', now + words[at])
        end
      end
      return run(unpack(words))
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


class Script(contextlib.AbstractContextManager):
    """Hears what is published to the tickets whose ids start with "here."."""

    def __init__(self, server, source=None):
        self.redis = redis.Redis(unix_socket_path=server.socket, decode_responses=True, protocol=2)
        self._sha = self.redis.script_load(PRELUDE + (source or SCRIPT.decode()))
        self._subscriber = self.redis.pubsub()
        self._subscriber.subscribe("aiolock:here")
        self.reset()

    def __exit__(self, *_):
        self._subscriber.close()
        self.redis.close()

    def reset(self):
        self.now = START
        self.redis.flushall()
        self.pushes()

    def advance(self, milliseconds):
        self.now += milliseconds
        for key in self.redis.keys():
            if 0 <= self.redis.pexpiretime(key) < self.now:
                self.redis.delete(key)

    def send(self, *requests, subscribed=True):
        keys = [key for r in requests for key in (r.name, f"{r.name}~queue")]
        words = [word for r in requests for word in (r.verb, r.id, str(r.terms))]
        return self.redis.evalsha(self._sha, len(keys), *keys, *words, int(subscribed), self.now)

    def inspect(self, name):
        """The tickets that have not expired, and whether the key is a stranger's."""
        [[_, _, foreign, *lines]] = self.send(Request(name, "inspect", "", ""))
        rows = [line.split()[:5] for line in lines]
        records = [Record(id, state, *map(int, numbers)) for id, state, *numbers in rows]
        return [record for record in records if record.expiry > self.now], foreign != -2

    def pushes(self):
        """What was published since the last call, each split into words."""
        self._subscriber.ping()
        heard = []
        while (message := self._subscriber.get_message(timeout=10))["type"] != "pong":
            if message["type"] == "message":
                heard.append(message["data"].split())
        return heard
