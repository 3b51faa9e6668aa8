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

local microseconds, digits -- the time, which a lone holder's release and renewal do without
local function read_clock()
  local time = call('TIME')
  microseconds = time[1] * 1000000 + time[2]
  digits = format('%d', microseconds) -- `..` would keep only 14
end

-- A name with a single holder and no queue is one string. Returns nil for every other case.
local function serve_alone(name, queue, verb, id, terms)
  if verb == 'wait' or verb == 'try' then
    local ttl, min_hold = match(terms, '^(%d+) (%d+) ')
    if (min_hold == '0' or ttl - min_hold >= 0) and call('EXISTS', queue) == 0 then
      if not microseconds then read_clock() end
      local value = VERSION .. id .. ' ' .. digits .. ' ' .. digits .. ' ' .. terms
      if call('SET', name, value, 'NX', 'PX', ttl) then return microseconds end
    end
  elseif verb == 'release' or verb == 'renew' then
    local value = redis.pcall('GET', name)
    if type(value) ~= 'string' then return end
    local holder, fence = match(value, '^aiolock:1 ([^ ]+) ([^ ]+) ')
    if holder ~= id then return end
    if verb == 'release' then return call('DEL', name) end
    local ttl = match(terms, '^(%d+) 0 ')
    if not ttl then return end
    call('PEXPIRE', name, ttl)
    return tonumber(fence)
  end
end

-- Everything else. Redis builds a script's functions anew on each call, so these wait until needed.
local function load_queue_protocol()
  local QUEUED = VERSION .. 'queued' -- the name's value while its holders are in the queue
  local ALONE = '^aiolock:1 (%S+) (%d+) (%d+) (%d+ %d+ %d+ %d+ .*)' -- and while they are not
  local WHOLE = 1e12 -- the weight of an exclusive ticket
  local STEPS = 100 -- tickets that one request may expire or admit
  local GRACE = 1000 -- milliseconds for a waiter whose subscriber closed to speak up

  if not microseconds then read_clock() end
  local now = math.floor(microseconds / 1000)
  local subscribed = ARGV[#ARGV] == '1'
  local name, queue, caller, q -- the request's keys and ticket id, and what is known of the name

  ------------------------------------------------------------------------------------- storage
  -- The queue is a sorted set used as an ordered map: a header, and each ticket twice, once
  -- under its id and once in the index of its state. One key is evicted or migrated whole.
  local INDEX = {holding = 'h', ending = 'h', polling = 'w', listening = 'w', buried = 'x'}

  local function new_ticket(id, state, fence, since, expiry, terms)
    local ttl, weight, limit = match(terms, '^([^ ]+) [^ ]+ ([^ ]+) ([^ ]+) ')
    return {
      id = id, state = state, fence = tonumber(fence), since = tonumber(since), terms = terms,
      expiry = tonumber(expiry), ttl = tonumber(ttl), weight = tonumber(weight),
      limit = tonumber(limit), record = false,
    }
  end

  local function parse(entry)
    if not entry then return end
    local record = match(entry, ' (.*)')
    local t = new_ticket(match(record, '^([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) (.*)'))
    t.record = record
    return t
  end

  local function describe(t)
    return format('%s %s %d %d %d ', t.id, t.state, t.fence, t.since, t.expiry) .. t.terms
  end

  local function holds(t) return t and INDEX[t.state] == 'h' end

  local function entries(t)
    local index = INDEX[t.state]
    local position = format('%s%016d ', index, index == 'w' and t.fence or t.expiry)
    return 't' .. t.id .. ' ' .. t.record, position .. t.record
  end

  local function range(prefix, offset, count)
    return call('ZRANGEBYLEX', queue, '[' .. prefix, '(' .. prefix .. '~', 'LIMIT', offset, count)
  end

  local function first(prefix) return parse(range(prefix, '0', '1')[1]) end

  local function find(id)
    return q.holder and q.holder.id == id and q.holder or first('t' .. id .. ' ')
  end

  local function put(t)
    t.record = describe(t)
    local by_id, by_state = entries(t)
    call('ZADD', queue, '0', by_id, '0', by_state)
    if t.expiry > q.ends then q.ends, q.ends_changed = t.expiry, true end
    if holds(t) then q.used, q.holder, q.holders_changed = q.used + t.weight, t, true end
  end

  local function drop(t)
    call('ZREM', queue, entries(t))
    if holds(t) then q.used, q.holder, q.holders_changed = q.used - t.weight, nil, true end
  end

  local function move(t, state, expiry)
    drop(t)
    t.state, t.expiry = state, expiry
    put(t)
  end

  local function drop_expired(index)
    for _ = 1, STEPS do
      local t = first(index)
      if not t or t.expiry > now then return end
      drop(t)
    end
  end

  -- Reads only. `q.ours` says that the name key still stands for the holders on record, and
  -- `q.holder` saves looking one up: it is the first to expire, or else the last written.
  local function open()
    local front = call('ZRANGE', queue, '0', '1')
    q = {used = 0, fence = 0, ends = 0, stall = 0, header = front[1], messages = {}}
    if q.header then
      local used, fence, ends, stall = match(q.header, '^aiolock:1 (%d+) (%d+) (%d+) (%d+)$')
      if not used then error('its queue is in a format that this release cannot read', 0) end
      q.used, q.fence = tonumber(used), tonumber(fence)
      q.ends, q.stall = tonumber(ends), tonumber(stall)
      if q.used > 0 then q.holder = parse(front[2]) end
    end
    local value = redis.pcall('GET', name)
    q.taken, q.ours = value and true, value == QUEUED and q.used > 0
    if type(value) == 'table' then
      q.type = call('TYPE', name).ok
      if q.type == 'string' then error(value.err, 0) end
    elseif value and not q.ours then
      local id, fence, since, terms = match(value, ALONE)
      if id then
        q.alone = new_ticket(id, 'holding', fence, since, call('PEXPIRETIME', name), terms)
        if q.alone.expiry < 0 then q.alone.expiry = now + q.alone.ttl end -- someone ran PERSIST
        q.ours, q.fence = true, math.max(q.fence, q.alone.fence)
      end
    end
  end

  local function save_name(size)
    local last = q.holder and q.holder.weight == q.used and q.holder
      or parse(call('ZREVRANGEBYLEX', queue, '(i', '[h', 'LIMIT', '0', '1')[1])
    if not last then return call('DEL', name) end
    q.dissolved = size == 2 and last.state == 'holding'
    local value = QUEUED
    if q.dissolved then
      value = format('%s%s %d %d ', VERSION, last.id, last.fence, last.since) .. last.terms
    end
    call('SET', name, value, 'PXAT', format('%d', last.expiry))
  end

  local function save()
    local size = call('ZCARD', queue) - (q.header and 1 or 0)
    if q.ours and (q.holders_changed or size == 2) then save_name(size) end
    if size == 0 or q.dissolved then return call('DEL', queue) end
    if size == 2 then q.ends, q.ends_changed = first('t').expiry, true end
    local header = format('%s%d %d %d %d', VERSION, q.used, q.fence, q.ends, q.stall)
    if header ~= q.header then
      call('ZADD', queue, '0', header)
      if q.header then call('ZREM', queue, q.header) end
    end
    if q.ends_changed then call('PEXPIREAT', queue, format('%d', q.ends)) end
  end

  ------------------------------------------------------------------------------------ granting
  local function topic(id) return 'aiolock:' .. match(id, '^[^.]*') end

  -- With no news, the message means "ask me again".
  local function tell(t, news)
    if t then q.messages[#q.messages + 1] = {topic(t.id), t.id .. (news or '')} end
  end

  -- Never true of the caller's own process, whose next waiter may have entered already.
  local function hung_up(t)
    local channel = t.state == 'listening' and topic(t.id)
    return channel and channel ~= topic(caller) and redis.pcall('PUBSUB', 'NUMSUB', channel)[2] == 0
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

  local function admit()
    -- Holders whose name key was evicted still block, until they leave or expire.
    if not q.ours and (q.taken or q.used > 0) then return end
    for _ = 1, STEPS do
      local t = q.used < WHOLE and first('w')
      if not t then return end
      if t.expiry <= now then
        drop(t)
      elseif q.used + t.weight > t.limit then
        return
      elseif hung_up(t) then
        if is_given_time(t) then return end
        drop(t)
      else
        -- The expiry stays the one that the waiter confirmed, so the dead all expire together.
        t.since = microseconds
        move(t, 'holding', t.expiry)
        local knows = t.id == caller or q.entered and topic(t.id) == topic(caller)
        if not knows then tell(t, format(' %d', t.fence)) end
        q.ours, q.entered = true, false
      end
    end
    q.retry = now
    tell(first_still_there())
  end

  local function min_hold_ends(t)
    return math.floor(t.since / 1000) + match(t.terms, ' (%d+)')
  end

  -- Always writes, even if nothing changes: WAIT vouches only for its own connection's writes.
  local function prolong(t)
    move(t, t.state, math.max(t.expiry, now + t.ttl, min_hold_ends(t)))
    return t.fence
  end

  local function loss(t)
    if t and (t.state == 'ending' or t.state == 'buried') then return {'lost', 'revoked'} end
    if not (t and q.ours) then return {'lost', 'removed'} end
  end

  -- A tombstone turns away a copy of the ticket's request that arrives late.
  local function bury(id, terms)
    drop_expired('x')
    local t = new_ticket(id, 'buried', 0, 0, now, terms)
    t.expiry = now + t.ttl
    put(t)
  end

  local function still_waiting(t, ahead)
    local blocker = q.holders_changed and first('h') or q.holder
    local retry = q.retry or blocker and blocker.expiry or call('PEXPIRETIME', name)
    retry = retry < 0 and t.ttl or math.max(retry - now, 0)
    return {'waiting', t.fence, ahead or 0, retry, blocker and blocker.fence or 0}
  end

  --------------------------------------------------------------------------------------- verbs
  local writers, readers = {}, {}

  function writers.wait(id, terms)
    local t, state, ahead = find(id), subscribed and 'listening' or 'polling', nil
    if t and INDEX[t.state] ~= 'w' then return loss(t) or prolong(t) end
    if q.type then error('the key holds a ' .. q.type .. ', which is data and not a lock', 0) end
    if t then
      move(t, state, now + t.ttl)
    else -- Waiters enter in order, so a ticket's place in the queue is also its fence.
      ahead, q.fence = q.fence, math.max(q.fence + 1, microseconds)
      t = new_ticket(id, state, q.fence, microseconds, now, terms)
      t.expiry = now + t.ttl
      put(t)
    end
    admit()
    q.admitted = true
    if q.holders_changed then t = find(id) end
    return holds(t) and prolong(t) or still_waiting(t, ahead)
  end

  function writers.try(id, terms)
    local reply = writers.wait(id, terms)
    if type(reply) == 'number' or reply[1] ~= 'waiting' then return reply end
    drop(find(id))
    return {'busy'}
  end

  -- A ticket that was handed the name inside its process still waits here until the release comes.
  function writers.renew(id)
    local t = find(id)
    return loss(t) or holds(t) and prolong(t) or still_waiting(t)
  end

  function writers.check(id)
    local t = find(id)
    return loss(t) or t.fence
  end

  function writers.release(id)
    local t = find(id)
    if t and t.state ~= 'buried' then drop(t) end
    return loss(t) or 1
  end

  -- Release to the next waiter, which has entered already and so is not told.
  function writers.pass(id)
    q.entered = true
    return writers.release(id)
  end

  function writers.bury(id, terms)
    local reply = writers.release(id)
    if not find(id) then bury(id, terms) end
    return reply
  end

  -- Release or bury, but leave a stand-in that keeps the name taken until min_hold is over.
  function writers.rest(id, terms, how)
    local t = find(id)
    local over = holds(t) and q.ours and min_hold_ends(t)
    local reply = writers[how](id, terms)
    if over and over > now then
      put(new_ticket(id .. '-', 'ending', t.fence, t.since, over, terms))
    end
    return reply
  end

  -- Take over the hold of `source`, and its fence.
  function writers.adopt(id, terms, source)
    local t = find(id)
    if t then return loss(t) or prolong(t) end
    local old = find(source)
    if loss(old) then return loss(old) end
    if not holds(old) then return {'error', 'the lock is still changing hands'} end
    writers.bury(source, old.terms)
    t = new_ticket(id, 'holding', old.fence, old.since, now, terms)
    put(t)
    return prolong(t)
  end

  -- End the hold of `id` once its holder has left, or at once.
  function writers.revoke(id, _, when)
    local t = find(id)
    if not holds(t) then return 0 end
    if when == 'now' then
      writers.bury(id, t.terms)
    else
      move(t, 'ending', t.expiry)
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
    local verb, argument = match(command, '^(%a+) ?(.*)')
    name, queue, caller = name_key, queue_key, verb == 'revoke' and '' or id
    if readers[verb] then return readers[verb](id, terms, argument) end
    open()
    -- At maxmemory Redis refuses a script whose first write could allocate. That is right for a
    -- new ticket only. On a replica, this also fails before stale data can be reported as a loss.
    if verb ~= 'wait' and verb ~= 'try' then call('ZREM', queue, '') end
    if q.holder and q.holder.expiry <= now then drop_expired('h') end
    if q.alone then put(q.alone) end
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
