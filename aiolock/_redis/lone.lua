-- Short cuts for a name that is free or has a lone holder. This is a part of protocol.lua.
--
-- The holder is the name's value, "aiolock:1 ID FENCE SINCE TERMS". The fence and SINCE have 16
-- digits each, so they start at `#id + 12` and `#id + 29`.

local value, front -- The name's value and the queue's first two entries, if they have been read.
if verb == 'release' or verb == 'renew' or verb == 'check' or verb == 'try' then
  value = redis.pcall('GET', name)
end

if verb == 'wait' or verb == 'try' and not value then
  front = call('ZRANGE', queue, '0', '1')
  if not front[1] then
    local ttl, min_hold = match(terms, '^(%d+) (%d+) ')
    if min_hold ~= '0' and ttl - min_hold < 0 then return end
    if not microseconds then read_clock(name, queue, verb) end
    local fence = microseconds_text
    local new = protected and QUEUED
      or VERSION .. id .. ' ' .. fence .. ' ' .. fence .. ' ' .. terms
    if call('SET', name, new, 'NX', 'PX', ttl) then
      if protected then protected.record(queue, id, terms, ttl) end
      return microseconds
    end
  end
elseif value == QUEUED then
  local reply = protected and verb ~= 'try' and protected.serve(name, queue, verb, id)
  if reply then return reply end
elseif value then
  local holder = type(value) == 'string' and match(value, '^aiolock:1 ([^ ]+) ')
  if verb == 'try' and holder and holder ~= id then
    local grant, its_terms, used = match(value, '^(%d+ %d+) (%d+ %d+ (%d+) .*)', #holder + 12)
    local weight, limit = match(terms, '^%d+ %d+ (%d+) (%d+) ')
    if not used or used + weight <= limit + 0 then return nil, value end
    if not microseconds then read_clock(name, queue, verb) end
    local left = call('PTTL', name)
    if left > 0 then
      return {'busy', format('%s holding %s %d ', holder, grant, now + left) .. its_terms, now}
    end
  elseif verb == 'release' and holder == id then
    -- The name may vanish only once the clock has passed its fence, or the next holder could get
    -- the same one. That is in doubt within one call, and if the clock counts whole milliseconds,
    -- in which case SINCE ends in 000.
    if not microseconds and match(value, '^000', #id + 42) then read_clock(name, name, verb) end
    if not microseconds or microseconds > match(value, '^%d+', #id + 12) + 0 then
      return call('DEL', name)
    end
  elseif protected then
    return nil, value -- The holder has no record in the queue yet, and is about to get one.
  elseif verb == 'check' and holder == id then
    return match(value, '^%d+', #id + 12) + 0
  elseif verb == 'renew' and holder == id then
    local ttl = match(terms, '^(%d+) 0 ') -- With a min_hold, the expiry depends on the clock.
    if ttl then
      local left = call('PTTL', name)
      call('PEXPIRE', name, left > ttl + 0 and format('%d', left) or ttl)
      return match(value, '^%d+', #id + 12) + 0
    end
  end
end
