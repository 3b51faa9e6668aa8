-- The verbs of an ordinary hold. This is a part of protocol.lua, which lists their replies.

local function holds(t) return t and INDEX[t.state] == 'h' end

local function min_hold_ends(t) return math.floor(t.since / 1000) + t.min_hold end

local function lease_ends(t)
  local ends = math.max(t.expiry, now + t.ttl)
  return t.min_hold > 0 and math.max(ends, min_hold_ends(t)) or ends
end

-- Always writes, even if nothing changes: WAIT vouches only for its own connection's writes.
local function prolong(q, t)
  move(q, t, t.state, lease_ends(t))
  return t.fence
end

-- Returns the reply for a ticket that does not hold the name, or nil if it does.
local function loss(q, t)
  if t and (t.state == 'ending' or t.state == 'buried') then return {'lost', 'revoked'} end
  if not (holds(t) and q.owner == 'us') then return {'lost', 'removed'} end
end

local function busy(q)
  local holder = first(q, 'h')
  return holder and {'busy', holder.record, now} or {'busy'}
end

local function still_waiting(q, t)
  local blocker = first(q, 'h')
  local ask_at = q.postponed and q.postponed.time or blocker and blocker.expiry
  if not ask_at then
    local left = call('PTTL', q.name)
    ask_at = now + (left < 0 and t.ttl or left)
  end
  local head = t.weight < t.limit and first(q, 'w')
  if head and head ~= t then
    ask_at = math.min(ask_at, now + WATCH_INTERVAL, head.expiry > now and head.expiry or ask_at)
  end
  if q.postponed then q.postponed.has_waiter = true end
  return format('%d %d %d %s', t.fence, blocker and blocker.fence or 0, ask_at, microseconds_text)
end

-- Serves `wait`, which may queue, and `try`, which may not.
local function claim(q, id, terms, may_queue)
  local t = find(q, id)
  if t and INDEX[t.state] ~= 'w' then
    local reply = loss(q, t) or prolong(q, t)
    admit(q)
    return reply
  end
  if q.owner == 'data' then
    local kind = call('TYPE', q.name).ok
    error({refused = 'the key holds a ' .. kind .. ', which is data and not a lock'})
  end

  if t then
    move(q, t, waiting_state, now + t.ttl)
    admit(q, t)
    if holds(t) then return prolong(q, t) end
    if may_queue then return still_waiting(q, t) end
    drop(q, t)
    admit(q)
    return busy(q)
  end

  -- Waiters enter in order, so a ticket's place in the queue is also its fence.
  admit(q)
  local place = math.max(q.fence + 1, microseconds)
  t = new_ticket(id, waiting_state, place, microseconds_text, now, terms)
  if has_room(q, t.weight, t.limit) and not first(q, 'w') then
    t.state, t.expiry = 'holding', lease_ends(t)
    put(q, t)
    q.fence, q.owner = t.fence, 'us'
    return t.fence
  end
  if not may_queue then return busy(q) end
  t.expiry = now + t.ttl
  put(q, t)
  q.fence = t.fence
  return still_waiting(q, t)
end

local verbs = {}

function verbs.renew(q, id)
  local t = find(q, id)
  return loss(q, t) or prolong(q, t)
end

function verbs.check(q, id)
  local t = find(q, id)
  return loss(q, t) or t.fence
end

-- If the queue was lost, a holder's release looks just like a waiter's, or like a late copy of an
-- earlier holder's. Only the sender can tell, so it is asked, and may answer with `vacate`. One
-- that shared the name is not asked, because it cannot know who else is still there.
function verbs.release(q, id, terms)
  local t = find(q, id)
  local holder = not t and first(q, 'h')
  if holder and holder.fence == 0 and tonumber(match(terms, '^%d+ 0 (%d+) ')) == WHOLE then
    return {'unrecorded', holder.id, holder.expiry - now}
  end
  local reply = t and INDEX[t.state] == 'w' and busy(q) or loss(q, t) or 1
  if t and t.state ~= 'buried' then drop(q, t) end
  return reply
end
