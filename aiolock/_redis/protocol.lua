-- The ticket protocol, format 1. docs/architecture.md describes what it stores.
--
-- KEYS   name, queue            for each request
-- ARGV   verb, id, terms        for each request; then '1' if the caller is subscribed
-- terms  "ttl min_hold weight limit pid host label", with times in milliseconds
--
-- Returns a reply for each request: an integer for "done" (the fence, if the ticket holds), or a
-- list that starts with a word. Every verb may be repeated or arrive late. A request that fails
-- does not stop the others.

local VERSION = 'aiolock:1 '
local call, match, format = redis.call, string.match, string.format

local time = call('TIME')
local microseconds = time[1] * 1000000 + time[2]
local first_fence = format('%d', microseconds) -- `..` would keep only 14 digits

-- A name with a single holder and no queue is one string. Returns nil for every other case.
local function serve_alone(name, queue, verb, id, terms)
  if verb == 'wait' or verb == 'try' then
    local ttl = match(terms, '^(%d+) 0 ')
    if ttl and call('EXISTS', queue) == 0 then
      local value = VERSION .. id .. ' ' .. first_fence .. ' ' .. terms
      if call('SET', name, value, 'NX', 'PX', ttl) then return microseconds end
    end
  elseif verb == 'release' or verb == 'renew' then
    local value = redis.pcall('GET', name)
    if type(value) ~= 'string' then return end
    local holder, fence, ttl = match(value, '^aiolock:1 (%S+) (%d+) (%d+) 0 ')
    if holder ~= id then return end
    if verb == 'release' then return call('DEL', name) end
    call('PEXPIRE', name, ttl)
    return tonumber(fence)
  end
end

-- Everything else. Redis builds a script's functions anew on each call, so these wait until needed.
local function load_queue_protocol()
  local QUEUED = VERSION .. 'queued' -- the name's value while its holders are in the queue
  local WHOLE = 1e12 -- the weight of an exclusive ticket
  local STEPS = 100 -- tickets that one request may expire or admit
  local GRACE = 1000 -- milliseconds for a waiter whose subscriber closed to speak up

  local now = math.floor(microseconds / 1000)
  local subscribed = ARGV[#ARGV] == '1'
  local name, queue, q -- the request's keys, and what is known of them

  ------------------------------------------------------------------------------------- storage
  -- The queue is a sorted set used as an ordered map: a header, and each ticket twice, once
  -- under its id and once in the index of its state. One key is evicted or migrated whole.
  local INDEX = {holding = 'h', ending = 'h', polling = 'w', listening = 'w', buried = 'x'}

  local function new_ticket(id, state, stamp, expiry, terms)
    local ttl, min_hold, weight, limit = match(terms, '^(%d+) (%d+) (%d+) (%d+) ')
    return {
      id = id, state = state, stamp = tonumber(stamp), expiry = tonumber(expiry), terms = terms,
      ttl = tonumber(ttl), min_hold = tonumber(min_hold),
      weight = tonumber(weight), limit = tonumber(limit), record = false, position = false,
    }
  end

  local function parse(entry)
    if not entry then return end
    local record = match(entry, '^%S+ (.*)')
    local t = new_ticket(match(record, '^(%S+) (%a+) (%d+) (%d+) (.*)'))
    t.record = record
    return t
  end

  local function describe(t)
    return format('%s %s %d %d ', t.id, t.state, t.stamp, t.expiry) .. t.terms
  end

  local function holds(t) return t and INDEX[t.state] == 'h' end

  local function entries(t)
    local index = INDEX[t.state]
    local position = format('%s%016d ', index, index == 'w' and t.stamp or t.expiry)
    return 't' .. t.id .. ' ' .. t.record, position .. t.record
  end

  local function range(prefix, offset, count)
    return call('ZRANGEBYLEX', queue, '[' .. prefix, '(' .. prefix .. '~', 'LIMIT', offset, count)
  end

  local function first(prefix) return parse(range(prefix, '0', '1')[1]) end

  local function find(id) return first('t' .. id .. ' ') end

  local function put(t)
    t.record = describe(t)
    local by_id, by_state = entries(t)
    call('ZADD', queue, '0', by_id, '0', by_state)
    q.ends = math.max(q.ends, t.expiry)
    if holds(t) then q.used, q.holders_changed = q.used + t.weight, true end
  end

  local function drop(t)
    call('ZREM', queue, entries(t))
    if holds(t) then q.used, q.holders_changed = q.used - t.weight, true end
  end

  local function move(t, state, stamp, expiry)
    drop(t)
    t.state, t.stamp, t.expiry = state, stamp, expiry
    put(t)
  end

  local function drop_expired(index)
    for _ = 1, STEPS do
      local t = first(index)
      if not t or t.expiry > now then return end
      drop(t)
    end
  end

  -- Reads only. `q.ours` says that the name key still stands for the holders on record.
  local function open()
    local front = call('ZRANGE', queue, '0', '1')
    q = {used = 0, stamp = 0, ends = 0, stall = 0, header = front[1], messages = {}}
    if q.header then
      local used, stamp, ends, stall = match(q.header, '^aiolock:1 (%d+) (%d+) (%d+) (%d+)$')
      if not used then error('its queue is in a format that this release cannot read', 0) end
      q.used, q.stamp = tonumber(used), tonumber(stamp)
      q.ends, q.stall = tonumber(ends), tonumber(stall)
      if q.used > 0 then q.earliest = parse(front[2]) end
    end
    local value = redis.pcall('GET', name)
    q.taken, q.ours = value and true, value == QUEUED and q.used > 0
    if type(value) == 'table' then
      q.type = call('TYPE', name).ok
      if q.type == 'string' then error(value.err, 0) end
    elseif value and not q.ours then
      local id, fence, terms = match(value, '^aiolock:1 (%S+) (%d+) (%d+ %d+ %d+ %d+ .*)')
      if id then
        q.alone = new_ticket(id, 'holding', fence, call('PEXPIRETIME', name), terms)
        if q.alone.expiry < 0 then q.alone.expiry = now + q.alone.ttl end -- someone ran PERSIST
        q.ours, q.stamp = true, math.max(q.stamp, q.alone.stamp)
      end
    end
  end

  local function save()
    local size = call('ZCARD', queue) - (q.header and 1 or 0)
    local last
    if q.ours and (q.holders_changed or size == 2) then
      last = parse(call('ZREVRANGEBYLEX', queue, '(i', '[h', 'LIMIT', '0', '1')[1])
      if not last then
        call('DEL', name)
      elseif size == 2 and last.state == 'holding' then
        local value = format('%s%s %d ', VERSION, last.id, last.stamp) .. last.terms
        call('SET', name, value, 'PXAT', format('%d', last.expiry))
        size = 0
      else
        call('SET', name, QUEUED, 'PXAT', format('%d', last.expiry))
      end
    end
    if size == 0 then return call('DEL', queue) end
    local header = format('%s%d %d %d %d', VERSION, q.used, q.stamp, q.ends, q.stall)
    if header ~= q.header then
      call('ZADD', queue, '0', header)
      if q.header then call('ZREM', queue, q.header) end
      call('PEXPIREAT', queue, format('%d', q.ends))
    end
  end

  ------------------------------------------------------------------------------------ granting
  -- Places in the queue and fences come from one counter.
  local function next_stamp()
    q.stamp = math.max(q.stamp + 1, microseconds)
    return q.stamp
  end

  local function topic(t) return 'aiolock:' .. match(t.id, '^[^.]*') end

  -- With no news, the message means "ask me again".
  local function tell(t, news)
    if t then q.messages[#q.messages + 1] = {topic(t), t.id .. (news or '')} end
  end

  local function hung_up(t)
    return t.state == 'listening' and redis.pcall('PUBSUB', 'NUMSUB', topic(t))[2] == 0
  end

  local function first_still_there()
    for offset = 0, math.huge, STEPS do
      local page = range('w', format('%d', offset), format('%d', STEPS))
      for _, entry in ipairs(page) do
        local t = parse(entry)
        if t.expiry > now and not hung_up(t) then return t end
      end
      if #page < STEPS then return end
    end
  end

  -- One pause covers all who were last heard before it began, however many died together.
  local function is_given_time(t)
    if t.expiry - t.ttl > q.stall then
      q.stall = now
      tell(first_still_there()) -- so that someone asks when the pause ends
    end
    q.retry = q.stall + GRACE > now and q.stall + GRACE
    return q.retry
  end

  local function admit(caller)
    -- Holders whose name key was evicted still block, until they leave or expire.
    if not q.ours and (q.taken or q.used > 0) then return end
    for _ = 1, STEPS do
      local t = q.used < WHOLE and first('w')
      if not t then return end
      if t.expiry <= now then
        drop(t)
      elseif q.used + t.weight > t.limit then
        return
      elseif t.id ~= caller and hung_up(t) then
        if is_given_time(t) then return end
        drop(t)
      else
        -- The expiry stays the one that the waiter confirmed, so the dead all expire together.
        local place = t.stamp
        move(t, 'holding', next_stamp(), t.expiry)
        q.ours = true
        if t.id ~= caller then tell(t, format(' %d %d', place, t.stamp)) end
      end
    end
    q.retry = now
    tell(first_still_there())
  end

  -- Always writes, even if nothing changes: WAIT vouches only for its own connection's writes.
  local function prolong(t)
    local held_until = math.floor(t.stamp / 1000) + t.min_hold
    move(t, t.state, t.stamp, math.max(t.expiry, now + t.ttl, t.min_hold > 0 and held_until or 0))
    return t.stamp
  end

  local function loss(t)
    if t and (t.state == 'ending' or t.state == 'buried') then return {'lost', 'revoked'} end
    if not (holds(t) and q.ours) then return {'lost', 'removed'} end
  end

  -- A tombstone turns away a copy of the ticket's request that arrives late.
  local function bury(t)
    drop_expired('x')
    put(new_ticket(t.id, 'buried', 0, now + t.ttl, t.terms))
  end

  local function still_waiting(t)
    local blocker = q.earliest
    if q.holders_changed then blocker = first('h') end
    local retry = q.retry or blocker and blocker.expiry or call('PEXPIRETIME', name)
    if retry < 0 then retry = now + t.ttl end
    return {'waiting', t.stamp, math.max(retry - now, 0), blocker and blocker.stamp or 0}
  end

  --------------------------------------------------------------------------------------- verbs
  local writers, readers = {}, {}

  function writers.wait(id, terms)
    local t, state = find(id), subscribed and 'listening' or 'polling'
    if t and INDEX[t.state] ~= 'w' then return loss(t) or prolong(t) end
    if q.type then error('the key holds a ' .. q.type .. ', which is data and not a lock', 0) end
    if t then
      move(t, state, t.stamp, now + t.ttl)
    else
      t = new_ticket(id, state, next_stamp(), now, terms)
      t.expiry = now + t.ttl
      put(t)
    end
    admit(id)
    q.admitted = true
    if q.holders_changed then t = find(id) end
    return holds(t) and prolong(t) or still_waiting(t)
  end

  function writers.try(id, terms)
    local reply = writers.wait(id, terms)
    if type(reply) == 'number' or reply[1] ~= 'waiting' then return reply end
    drop(find(id))
    return {'busy'}
  end

  function writers.renew(id)
    local t = find(id)
    return loss(t) or prolong(t)
  end

  function writers.check(id)
    local t = find(id)
    return loss(t) or t.stamp
  end

  function writers.release(id)
    local t = find(id)
    if t and t.state ~= 'buried' then drop(t) end
    return t and INDEX[t.state] == 'w' and 1 or loss(t) or 1
  end

  function writers.bury(id, terms)
    local reply = writers.release(id)
    if not find(id) then bury(new_ticket(id, 'buried', 0, 0, terms)) end
    return reply
  end

  -- Leave, but keep the name taken until min_hold is over.
  function writers.rest(id, terms)
    local t = find(id)
    local over = holds(t) and q.ours and math.floor(t.stamp / 1000) + t.min_hold
    if not over or over <= now or t.min_hold == 0 then return writers.bury(id, terms) end
    local reply = loss(t) or 1
    move(t, 'ending', t.stamp, over)
    return reply
  end

  -- Take over the hold of `source`, and its fence.
  function writers.adopt(id, terms, source)
    local t = find(id)
    if t then return loss(t) or prolong(t) end
    local old = find(source)
    if loss(old) then return loss(old) end
    drop(old)
    bury(old)
    t = new_ticket(id, 'holding', old.stamp, now, terms)
    put(t)
    return prolong(t)
  end

  -- End the hold of `id` once its holder has left, or at once.
  function writers.revoke(id, _, when)
    local t = find(id)
    if not holds(t) then return 0 end
    if when == 'now' then
      drop(t)
      bury(t)
    else
      move(t, 'ending', t.stamp, t.expiry)
    end
    tell(t)
    return 1
  end

  function readers.peek()
    local start = redis.pcall('GETRANGE', name, '0', '9')
    if start == VERSION then return {'report', 'held'} end
    local live = call('ZRANGEBYLEX', queue, format('[h%016d', now + 1), '(i', 'LIMIT', '0', '1')
    if live[1] then return {'report', 'held'} end
    return {'report', call('EXISTS', name) == 1 and 'foreign' or 'free'}
  end

  function readers.inspect()
    open()
    local reply = {'report', now, q.taken and not q.ours and call('PTTL', name) or -2}
    if q.alone then reply[4] = describe(q.alone) end
    for _, index in ipairs({'h', 'w'}) do
      for _, entry in ipairs(range(index, '0', '-1')) do
        reply[#reply + 1] = match(entry, '^%S+ (.*)')
      end
    end
    return reply
  end

  -- A quorum member's marker: who it is, since when, who founded the quorum, the highest fence.
  function readers.vote(id, founders, fence)
    if call('EXISTS', name) == 0 then
      call('HSET', name, 'format', '1', 'id', id, 'born', format('%d', now), 'fence', '0')
    end
    if founders ~= '' then call('HSETNX', name, 'founders', founders) end
    local marker = call('HMGET', name, 'id', 'born', 'founders', 'fence')
    if tonumber(fence) > tonumber(marker[4]) then call('HSET', name, 'fence', fence) end
    return {'report', marker[1], now - marker[2], marker[3] or '', tonumber(marker[4])}
  end

  return function(name_key, queue_key, command, id, terms)
    name, queue = name_key, queue_key
    local verb, argument = match(command, '^(%a+) ?(.*)')
    if readers[verb] then return readers[verb](id, terms, argument) end
    open()
    -- At maxmemory Redis refuses a script whose first write could allocate. That is right for a
    -- new ticket only. On a replica, this also fails before stale data can be reported as a loss.
    if verb ~= 'wait' and verb ~= 'try' then call('ZREM', queue, '') end
    if q.alone then put(q.alone) end
    if q.earliest and q.earliest.expiry <= now then drop_expired('h') end
    local ok, reply = pcall(writers[verb], id, terms, argument)
    if ok and not q.admitted then admit() end
    save() -- an error undoes nothing, so the header must follow whatever was written
    if not ok then error(reply, 0) end
    -- Last, so that nobody hears of a grant that was not stored. The ACL may forbid it.
    for _, message in ipairs(q.messages) do redis.pcall('PUBLISH', message[1], message[2]) end
    return reply
  end
end

local serve_queued
local function serve(...)
  local reply = serve_alone(...)
  if reply then return reply end
  serve_queued = serve_queued or load_queue_protocol()
  return serve_queued(...)
end

-- While a Cluster slot migrates, a call may declare the name alone and pass its queue in ARGV.
local keys = #KEYS == 1 and {KEYS[1], table.remove(ARGV, 1)} or KEYS
local replies = {}
for i = 1, #keys / 2 do
  local k, a = 2 * i, 3 * i
  local ok, reply = pcall(serve, keys[k - 1], keys[k], ARGV[a - 2], ARGV[a - 1], ARGV[a])
  replies[i] = ok and reply or {'error', type(reply) == 'table' and reply.err or tostring(reply)}
end
return replies
