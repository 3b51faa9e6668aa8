-- Telling the time where TIME or PEXPIRETIME is missing. This is a part of protocol.lua.

local FAR = 2 ^ 42 -- A time in the year 2109, in milliseconds.

local call, format = redis.call, string.format -- `read_clock` comes before the shared ones.
local clock = {}

-- Gives `key` a known expiry, reads how far off that is, and leaves the key as it was.
local function probe(key, is_claim)
  local left = call('PTTL', key)
  -- At maxmemory the first write decides: SET is refused, as a claim should be, and ZREM is not.
  if not is_claim then redis.pcall('ZREM', key, '') end
  call('SET', key, '', 'NX', 'PX', '1000')
  call('PEXPIREAT', key, format('%d', FAR))
  local now = FAR - call('PTTL', key)
  if left < 0 then
    call(left == -1 and 'PERSIST' or 'DEL', key)
    return now
  end
  call('PEXPIREAT', key, format('%d', now + left))
  -- If the key has just expired and taken a fence with it, the time must not be from before that.
  return call('EXISTS', key) == 1 and now or now + left
end

-- Returns milliseconds. Of the two keys only `own` is ever written, since `name` may be a
-- stranger's, and only if neither can tell the time by being read.
function clock.from_keys(name, own, is_claim)
  for _, key in ipairs({name, own}) do
    local left = call('PTTL', key)
    local expiry = left > 0 and redis.pcall('PEXPIRETIME', key)
    if type(expiry) == 'number' and expiry > 0 then return expiry - left end
  end
  return probe(own, is_claim)
end

-- PEXPIRETIME of a key of ours, for Redis 6. Its clock runs on during a script, so the sum is exact
-- only if the clock did not tick meanwhile. Failing that it is late, which cuts no lease short.
function clock.expiry(key)
  local left, now
  for _ = 1, 4 do
    local before = now
    left = call('PTTL', key)
    if left < 0 then return left end
    local time = redis.pcall('TIME')
    if time.err then return probe(key, false) + left end
    now = time[1] * 1000 + math.floor(time[2] / 1000)
    if now == before then break end
  end
  return now + left
end

return clock
