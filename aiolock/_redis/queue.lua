-- How a queue is stored. This is a part of protocol.lua.
--
-- The queue is one sorted set, so that it is evicted or migrated whole. All scores are 0, which
-- makes it an ordered map. It has a header, and each ticket twice: under its id (index 't'), and
-- among the holders ('h', by expiry), the waiters ('w', by fence) or the tombstones ('x').
--
-- Tickets are written at once. The header and the name's key follow in `save`.

local INDEX = {holding = 'h', ending = 'h', polling = 'w', listening = 'w', buried = 'x'}

-- `since` stays text, because it is copied far more often than it is used.
local function new_ticket(id, state, fence, since, expiry, terms)
  local ttl, min_hold, weight, limit = match(terms, '^([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) ')
  return {
    id = id, state = state, fence = fence, since = since, expiry = expiry, terms = terms,
    ttl = ttl + 0, min_hold = min_hold + 0, weight = weight + 0, limit = limit + 0, record = false,
  }
end

local function parse(entry)
  local record, id, state, fence, since, expiry, terms =
    match(entry, '^[^ ]+ (([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) (.*))')
  local t = new_ticket(id, state, fence + 0, since, expiry + 0, terms)
  t.record = record
  return t
end

local function describe(t)
  return format('%s %s %d %s %d ', t.id, t.state, t.fence, t.since, t.expiry) .. t.terms
end

local function entries(t)
  local index = INDEX[t.state]
  local position = format('%s%016d ', index, index == 'w' and t.fence or t.expiry)
  return 't' .. t.id .. ' ' .. t.record, position .. t.record
end

local function range(q, prefix, count)
  return call('ZRANGEBYLEX', q.key, '[' .. prefix, '(' .. prefix .. '~', 'LIMIT', '0', count)
end

-- A ticket is one table however it was found, so that a change to it is seen everywhere.
local function remember(q, entry)
  local t = parse(entry)
  local known = q.tickets[t.id]
  if known and known.record == t.record then return known end
  q.tickets[t.id] = t
  return t
end

-- Returns the first holder or waiter, or false.
local function first(q, index)
  if q.first[index] == nil then
    local entry = (index ~= 'h' or q.used > 0) and range(q, index, '1')[1]
    q.first[index] = entry and remember(q, entry) or false
  end
  return q.first[index]
end

local function put(q, t)
  t.record = describe(t)
  local by_id, by_state = entries(t)
  call('ZADD', q.key, '0', by_id, '0', by_state)
  local index = INDEX[t.state]
  local front = q.first[index]
  if index == 'h' then
    if q.used == 0 or front and t.expiry < front.expiry then q.first.h = t end
    q.used = q.used + t.weight
  elseif front == false then
    q.first[index] = t
  end
  if t.expiry > q.ends then q.ends = t.expiry end
  q.tickets[t.id], q.changed[index] = t, true
end

-- Accounts for a ticket whose entries have been removed.
local function forget(q, t)
  local index = INDEX[t.state]
  local front = q.first[index]
  if front and front.id == t.id then q.first[index] = nil end
  if index == 'h' then q.used = q.used - t.weight end
  q.tickets[t.id], q.changed[index] = nil, true
end

local function drop(q, t)
  call('ZREM', q.key, entries(t))
  forget(q, t)
end

local function move(q, t, state, expiry)
  drop(q, t)
  t.state, t.expiry = state, expiry
  put(q, t)
end

local function find(q, id)
  local t = q.tickets[id]
  if not t then
    local entry = q.header and range(q, 't' .. id .. ' ', '1')[1]
    t = entry and remember(q, entry)
  end
  -- So many holders may have expired together that this one has not been swept yet.
  if t and t.expiry <= now and INDEX[t.state] == 'h' then return drop(q, t) end
  return t
end

-- Stands for the holders of a name whose queue was lost, until the last of them would expire. It
-- alone has the fence 0. Its id is the same for whoever finds it, and differs from loss to loss.
local function unknown_holder(expiry)
  local ttl = math.max(expiry - now, 1)
  local terms = format('%d 0 %d %d 0 unknown its record was lost', ttl, WHOLE, WHOLE)
  return new_ticket(format('unknown.%d', expiry), 'ending', 0, microseconds_text, expiry, terms)
end

-- Changes nothing. Returns the queue, and the holder that only the name's key tells of, if there
-- is one. `value` is that key's content, if it has been read already.
local function read(name, key, value)
  local front = call('ZRANGE', key, '0', '1')
  local q = {
    name = name, key = key,
    owner = 'nobody', -- Who wrote the name's key: 'nobody', 'us', 'stranger', or 'data'.
    used = 0, fence = 0, ends = 0, stall = 0, -- The fields of the header.
    header = front[1], -- As it is stored.
    tickets = {}, first = {}, -- What has been read so far, by id and by index.
    changed = {h = false, w = false, x = false}, -- Which indexes have been written.
    messages = {}, -- To publish after saving: "ID FENCE" is a grant, and "ID" means "ask again".
    postponed = false, -- See cleanup.lua.
  }
  if q.header then
    local used, fence, ends, stall = match(q.header, HEADER)
    if not used then error({refused = 'its queue is in a format that this release cannot read'}) end
    q.used, q.fence, q.ends, q.stall = used + 0, fence + 0, ends + 0, stall + 0
    if q.used > 0 and front[2] then q.first.h = remember(q, front[2]) end
  else
    q.first.w = false
  end

  if value == nil then value = redis.pcall('GET', name) end
  if type(value) == 'table' then
    if call('TYPE', name).ok == 'string' then error(value.err, 0) end
    q.owner = 'data'
  elseif value == QUEUED and q.used > 0 then
    q.owner = 'us'
  elseif value == QUEUED then
    local expiry = run('expiry.lua', name)
    q.owner = expiry > 0 and 'us' or 'stranger'
    if expiry > 0 then return q, unknown_holder(expiry) end
  elseif value then
    local id, fence, since, terms =
      match(value, '^aiolock:1 (%S+) (%d+) (%d+) (%d+ %d+ %d+ %d+ .*)')
    q.owner = id and 'us' or 'stranger'
    if id then
      local t = new_ticket(id, 'holding', fence + 0, since, run('expiry.lua', name), terms)
      if t.expiry < 0 then t.expiry = now + t.ttl end -- Someone ran PERSIST.
      q.fence = math.max(q.fence, t.fence)
      return q, t
    end
  end
  return q
end

-- The name's key expires with the last holder. Returns true if the queue is no longer needed.
local function save_name(q, count)
  if q.used == 0 then
    call('DEL', q.name)
    q.owner = 'nobody'
    return false
  end
  local last = q.first.h
  if not last or last.weight ~= q.used then
    last = parse(call('ZREVRANGEBYLEX', q.key, '(i', '[h', 'LIMIT', '0', '1')[1])
  end
  -- The queue has to stay while it alone knows of a fence that the clock has not passed.
  local is_lone = count == 1 and last.state == 'holding' and not protected
    and (q.fence == last.fence or q.fence < microseconds)
  local value = QUEUED
  if is_lone then
    value = format('%s%s %d %s ', VERSION, last.id, last.fence, last.since) .. last.terms
  end
  run('set_name.lua', q.name, value, format('%d', last.expiry))
  return is_lone
end

-- The queue is deleted only when it has at most one ticket, so that never takes long.
local function save(q)
  local stays_pinned = is_pinned and q.used > 0
  if stays_pinned then call('PERSIST', q.key) end -- Also undoes an earlier release's expiry.
  if not (q.changed.h or q.changed.w or q.changed.x) then return end
  local count = (call('ZCARD', q.key) - (q.header and 1 or 0)) / 2
  local is_lone = q.owner == 'us' and (q.changed.h or count == 1) and save_name(q, count)
  if is_lone or count == 0 and q.fence < microseconds then return call('DEL', q.key) end
  -- The header alone stays until the clock has passed its fence, which is within a millisecond.
  if count == 0 then q.ends = math.min(q.ends, math.floor(q.fence / 1000) + 1) end
  if count == 1 then q.ends = parse(range(q, 't', '1')[1]).expiry end
  local header = format('%s%d %d %d %d', VERSION, q.used, q.fence, q.ends, q.stall)
  if header ~= q.header then
    call('ZADD', q.key, '0', header)
    if q.header then call('ZREM', q.key, q.header) end
  end
  if not stays_pinned then call('PEXPIREAT', q.key, format('%d', q.ends)) end
end
