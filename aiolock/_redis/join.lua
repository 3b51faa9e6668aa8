-- The short cut for a newcomer that finds no room. It goes on from the `value` and `front` that
-- lone.lua has read. This is a part of protocol.lua.

local ttl, weight, limit = match(terms, '^([^ ]+) [^ ]+ ([^ ]+) ([^ ]+) ')
front = front or call('ZRANGE', queue, '0', '1')
local header = front[1]
local used, last_fence, ends, stall, held_until, blocker
local lone, lone_record -- A lone holder is yet to be put in the queue.
if header then
  -- The name's key may have been evicted. Any other change to it is left to the first poll.
  if protected and not value and redis.pcall('GET', name) ~= QUEUED then return end
  used, last_fence, ends, stall = match(header, HEADER)
  if not used or used == '0' then return end
  held_until, blocker = match(front[2], '^h0*([^ ]+) [^ ]+ [^ ]+ ([^ ]+)')
elseif verb == 'wait' then
  local held, grant, its_terms = redis.pcall('GET', name), nil, nil
  if type(held) ~= 'string' then return end
  lone, grant, blocker, its_terms, used =
    match(held, '^aiolock:1 ([^ ]+) ((%d+) %d+) (%d+ %d+ (%d+) %d+ .*)')
  if not lone or lone == id then return end
  held_until = format('%d', run('expiry.lua', name))
  last_fence, ends, stall = blocker, held_until, '0'
  lone_record = lone .. ' holding ' .. grant .. ' ' .. held_until .. ' ' .. its_terms
else
  return
end
local ask_at = held_until
if held_until + 0 <= now or used ~= limit and used + weight <= limit + 0 then return end

if header then
  local is_repeat = call('ZRANGEBYLEX', queue, '[t' .. id .. ' ', '(t' .. id .. '!')[1]
  if is_repeat then return end
  local may_share = weight ~= limit
  local entry = (may_share or used ~= EXCLUSIVE)
    and call('ZRANGEBYLEX', queue, '[w', '(x', 'LIMIT', '0', '1')[1]
  if entry then -- The first waiter has to be there and not fit, or admission has work to do.
    --#include live_waiter.lua
    if used + its_weight <= its_limit + 0 then return end
    if may_share then ask_at = format('%d', math.min(ask_at, now + WATCH_INTERVAL, its_expiry)) end
  end
end
if verb == 'try' then return {'busy', sub(front[2], RECORD), now} end

local fence = microseconds > last_fence + 0 and microseconds_text or format('%d', last_fence + 1)
local expiry = format('%d', now + ttl)
if now + ttl > ends + 0 then ends = expiry end
local record = id .. ' ' .. waiting_state .. ' ' .. fence .. ' ' .. microseconds_text .. ' '
  .. expiry .. ' ' .. terms
local new_header = VERSION .. used .. ' ' .. fence .. ' ' .. ends .. ' ' .. stall
local by_id, by_fence = 't' .. id .. ' ' .. record, 'w' .. fence .. ' ' .. record
if header then
  call('ZADD', queue, '0', new_header, '0', by_id, '0', by_fence)
  call('ZREM', queue, header)
else
  call('ZADD', queue, '0', new_header, '0', by_id, '0', by_fence,
    '0', 'h000' .. held_until .. ' ' .. lone_record, '0', 't' .. lone .. ' ' .. lone_record)
end
if is_pinned then call('PERSIST', queue) else call('PEXPIREAT', queue, ends) end
if lone then run('set_name.lua', name, QUEUED, held_until) end
return fence .. ' ' .. blocker .. ' ' .. ask_at .. ' ' .. microseconds_text
