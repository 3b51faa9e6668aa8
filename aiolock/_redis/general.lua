-- The general case, which can serve any request. This is a part of protocol.lua.
--
-- A name is opened by its first request, and saved when the call ends.

local caller -- The id of the ticket that sent the request being served, if one did.
local opened, unsaved = {}, {} -- By name: the queues yet to be saved, and why one could not be.

local function lazily(build)
  local part
  return function()
    if part == nil then part = build() end
    return part
  end
end

--#include queue.lua
--#include admission.lua
--#include verbs.lua

local rare_verbs = lazily(function() return run('rare_verbs.lua') end)

-- On a server that has never evicted a key, a name that is missing was deleted on purpose.
local may_have_evicted = lazily(function()
  return not match(tostring(redis.pcall('INFO', 'stats')), '\nevicted_keys:0\r')
end)

local function open(name, queue, value)
  local q, unlisted_holder = read(name, queue, value)
  if unlisted_holder then put(q, unlisted_holder) end
  if protected and q.owner == 'nobody' and q.used > 0 and may_have_evicted() then
    q.owner, q.changed.h = 'us', true -- The queue has kept rivals out, so the name is restored.
  end
  opened[name] = q
  if first(q, 'h') and q.first.h.expiry <= now then cleanup().expire_holders(q) end
  return q
end

-- An error undoes nothing, so a queue is saved even if a request on it has failed. Publishing
-- comes last, so that nobody hears of a grant that was not stored. Returns why a save has failed.
local function close(name)
  local q = opened[name]
  if not q then return unsaved[name] end
  opened[name] = nil
  local ok, cause = pcall(save, q)
  if not ok then
    unsaved[name] = cause
    return cause
  end
  if q.postponed and not q.postponed.has_waiter then pcall(cleanup().wake_a_waiter, q) end
  for _, message in ipairs(q.messages) do -- The ACL may forbid publishing.
    redis.pcall('PUBLISH', CHANNEL .. match(message, '^[^. ]*'), message)
  end
  return unsaved[name]
end

local is_writable = false
local function serve(name, queue, verb, id, terms, value)
  if not microseconds then read_clock(name, queue, verb) end
  local argument = ''
  if not (verbs[verb] or verb == 'wait') then verb, argument = match(verb, '^(%a+) ?(.*)') end
  caller = verb ~= 'revoke' and id -- The id of a revocation is another process's.
  if steps < STEPS_PER_REQUEST then steps = STEPS_PER_REQUEST end
  if verb == 'wait' or verb == 'try' then
    return claim(opened[name] or open(name, queue, value), id, terms, verb == 'wait')
  elseif verb == 'peek' or verb == 'inspect' or verb == 'vote' then
    close(name) -- The report must show what this call has done.
    return run('reports.lua')[verb](name, queue, id, terms, argument)
  end
  -- At maxmemory Redis refuses a script whose first write could allocate, which is right only
  -- for a new ticket. On a replica, this fails before stale data can be reported as a loss.
  is_writable = is_writable or call('ZREM', queue, '')
  local q = opened[name] or open(name, queue, value)
  local reply = (verbs[verb] or rare_verbs()[verb])(q, id, terms, argument)
  admit(q)
  return reply
end

return {serve = serve, close = close, opened = opened}
