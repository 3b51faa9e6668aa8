-- The short cut for a holder that makes way for one waiter of its own weight, which leaves the
-- header as it is. The name's key is QUEUED. This is a part of protocol.lua.

local waiters = call('ZRANGEBYLEX', queue, '[w', '(x', 'LIMIT', '0', '2')
local entry = waiters[1]
if not entry then return nil, value end
front = call('ZRANGE', queue, '0', '1')
local header, by_expiry, by_id = front[1], front[2], nil
local used = match(header, '^aiolock:1 ([^ ]+) ')
if not used or used == '0' then return end
local soonest = sub(by_expiry, #'h000' + 1, RECORD - 2) -- When the first holder expires.
if soonest + 0 <= now then return end

-- The ticket that leaves is mostly the holder that expires first.
if sub(by_expiry, RECORD, RECORD + #id - 1) ~= id
  or not match(by_expiry, '^ holding ', RECORD + #id) then
  by_id = call('ZRANGEBYLEX', queue, '[t' .. id .. ' ', '(t' .. id .. '!')[1]
  local record, expiry = match(by_id or '', '^[^ ]+ ([^ ]+ holding [^ ]+ [^ ]+ ([^ ]+) .*)')
  if not record then return end
  by_expiry = 'h000' .. expiry .. ' ' .. record
end
local freed = used == EXCLUSIVE and used -- Its weight, which is all there is if it is exclusive.
  or match(by_expiry, '^[^ ]+ [^ ]+ ([^ ]+)', RECORD + #id + ID_TO_TERMS)

--#include live_waiter.lua
if its_weight ~= freed or used ~= its_limit and used + 0 > its_limit + 0 then return end
if waiters[2] and used ~= EXCLUSIVE then -- It has to be there and not fit, or admission goes on.
  local entry = waiters[2] -- Inside this block, `its_` means the second waiter.
  --#include live_waiter.lua
  if used + its_weight <= its_limit + 0 then return end
end

-- Five entries are the header and two tickets. The header may then have to change after all.
local is_last_ticket = not waiters[2] and call('ZCARD', queue) == 5
if is_last_ticket then
  local _, last_fence, ends = match(header, HEADER)
  if its_fence ~= last_fence or protected and its_expiry ~= ends then return end
end

-- ZREM comes first, because at maxmemory Redis refuses a script whose first write could allocate.
if is_last_ticket and not protected then
  call('ZREM', queue, '')
  value = VERSION .. its_id .. ' ' .. its_fence .. ' ' .. microseconds_text .. ' ' .. its_terms
  run('set_name.lua', name, value, its_expiry)
  call('DEL', queue) -- This is last, so that no ticket is lost if the name cannot be written.
else
  local record = its_id .. ' holding ' .. its_fence .. ' ' .. microseconds_text .. ' '
    .. its_expiry .. ' ' .. its_terms
  by_id = by_id or 't' .. id .. sub(by_expiry, RECORD - 1)
  call('ZREM', queue, by_expiry, by_id, entry, 't' .. its_id .. sub(entry, RECORD - 1))
  call('ZADD', queue, '0', 'h000' .. its_expiry .. ' ' .. record,
    '0', 't' .. its_id .. ' ' .. record)
  -- The name's key expires with the last holder.
  local last = freed ~= used and call('ZREVRANGEBYLEX', queue, '(i', '[h', 'LIMIT', '0', '1')[1]
  call('PEXPIREAT', name, last and match(last, '^h0*([^ ]+)') or its_expiry)
  if is_pinned then call('PERSIST', queue) end
end
local push = its_id .. ' ' .. its_fence
if is_callers and its_state == 'listening' then return push end -- That spares Redis a write.
redis.pcall('PUBLISH', CHANNEL .. its_process, push)
return 1
