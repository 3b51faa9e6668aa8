-- The ticket protocol, format 1. docs/architecture.md describes what it stores.
--
-- KEYS   name, queue            for each request
-- ARGV   verb, id, terms        for each request; then the flags
-- terms  "ttl min_hold weight limit pid host label", with times in milliseconds
-- flags  '1' if the caller is subscribed, or '0'; then the protection that eviction.py chose:
--          '-'  A lone holder is the name's key alone.
--          'b'  Every holder is recorded in the queue too, and a check uses both keys.
--          'p'  The same, and the queue is pinned: it has no expiry while it has a holder.
--
-- The script returns the reply, or a list of them if there are several requests:
--
--   wait                 Hold the name, or keep a place in its queue  fence, waiting or lost
--   try                  Hold the name, but do not queue              fence, busy or lost
--   any TOKEN            Try, unless this call has granted that TOKEN fence, busy or lost
--   renew                Keep a hold for its ttl from now             fence or lost
--   extend MILLISECONDS  Keep it for that long. Neither ever shortens fence or lost
--   downgrade            Give a hold the lighter `terms` of a reader  fence or lost
--   check                Look at a hold                               fence or lost
--   release              Give up a hold or a place                    1, push, busy, lost, or
--                                                                     unrecorded
--   bury                 Release, and turn away a late `wait`         1 or lost
--   rest release|bury    The same, but keep the name for min_hold     1 or lost
--   adopt ID             Take over the hold of ticket ID              fence or lost
--   revoke [now]         End the hold of another process              1, or 0 if there is none
--   vacate ID            Remove the unknown holder ID                 lost
--   sweep                Unpin a queue whose holders have expired     1
--   peek, inspect, vote  See reports.lua                              report
--
--   'PLACE BLOCKER ASK_AT MICROSECONDS' Waiting, as text because a list costs Redis more. PLACE is
--                                       the fence that the ticket will have, and BLOCKER that of
--                                       the holder that expires first, or 0. It should ask again
--                                       by ASK_AT. The last number is the server's time.
--   'ID FENCE'                          Push: released, which let in a waiter of the caller's own.
--   {'unrecorded', ID, left}            The ticket is lost, and so is the record of who holds the
--                                       name for `left` more milliseconds. See `verbs.release`.
--   {'refused', text}                   The request did nothing, and a repeat would do nothing.
--   {'error', text}                     The server's own error. The request may have had effects.
--   {'busy', record, now}               Others hold the name. `record` is one of them, if any is
--                                       known. A waiter that leaves is told this too.
--   {'lost', 'removed' or 'revoked'}   {'report', ...}
--
-- Every verb may be repeated or arrive late. A request that fails does not stop the others. The
-- work of one call is bounded however long the queues are, except for `inspect`.
--
-- A request is served by the first of these that can:
--
--   lone.lua, protected.lua  A name that is free or has one holder.
--   join.lua                 A newcomer that has to queue.
--   hand_over.lua            A release that admits one waiter.
--   general.lua              Anything.
--
-- The short cuts only spare Redis's CPU. They are the body of `short_cut`, so a bare `return` in
-- any of them leaves the request to the general case. Each reads first, and does that at anything
-- unusual, such as a repeat or a dead ticket. If it does write, it stores just what the general
-- case would.
--
-- Numbers stay text where they are copied, and `text + 0` is `tonumber(text)` at half the cost.
--
-- Redis builds a script's functions anew on each call, along with each variable that they share,
-- and that is a large part of its work. So script.py puts the script together in this way:
--
--   run(FILE, ...)  Runs the file as a function, which is built only if the line is reached.
--   #include FILE   Stands for the file's text.
--   CONSTANT        Stands for its value, if that is a string or a number.
--
-- A part sees the locals that come before it.

local VERSION = 'aiolock:1 '
local QUEUED = 'aiolock:1 queued' -- The name's value while its holders are in the queue.
local HEADER = '^aiolock:1 (%d+) (%d+) (%d+) (%d+)$' -- used, fence, ends, stall
local CHANNEL = 'aiolock:' -- With the part of an id before its dot, which is the process.
local WHOLE = 1e12 -- The weight of an exclusive ticket.
local EXCLUSIVE = '1000000000000' -- The same, as it is stored.

-- Where the record starts in the entry of a holder or a waiter, after a letter and 16 digits. A
-- fence has that many, and an expiry has 13.
local RECORD = 19
local ID_TO_TERMS = 57 -- The length of " holding FENCE SINCE EXPIRY ".

-- Nothing announces the death of a waiter, so one that might get in past it asks this often, in
-- milliseconds. With GRACE, that keeps the delay under 2 s.
local WATCH_INTERVAL = 500

-- The clock is read at most once, and a lone holder's release and renewal mostly do without it.
local microseconds, microseconds_text, now -- `now` is in milliseconds.
local function read_clock(name, own_key, verb)
  local time = redis.pcall('TIME')
  microseconds = time[1] and time[1] * 1000000 + time[2]
    or run('clock.lua').from_keys(name, own_key, verb == 'wait' or verb == 'try') * 1000
  -- Joining the halves is cheaper than `format`, and right unless the second needs leading zeros.
  microseconds_text = microseconds % 1000000 >= 100000 and time[1] and time[1] .. time[2]
    or string.format('%d', microseconds)
  now = (microseconds - microseconds % 1000) / 1000
end

-- Returns the reply. Otherwise it returns nil, and the name's value if it has that at hand. The
-- last four arguments are the same for a whole call, but would cost more as shared variables.
local function short_cut(name, queue, verb, id, terms, waiting_state, is_pinned, protected,
    read_clock)
  local call, match, format, sub = redis.call, string.match, string.format, string.sub
  --#include lone.lua
  if not microseconds then read_clock(name, queue, verb) end
  if verb == 'wait' or verb == 'try' and value == QUEUED then
    --#include join.lua
  elseif verb == 'release' and value == QUEUED then
    --#include hand_over.lua
  elseif verb == 'sweep' then
    --#include unpin.lua
  end
  return nil, value
end

local call, match, format, sub = redis.call, string.match, string.format, string.sub

-- While a Cluster slot migrates, a call may declare the name alone and pass its queue in ARGV.
local keys = #KEYS == 1 and {KEYS[1], table.remove(ARGV, 1)} or KEYS
local listens, protection = match(ARGV[#ARGV], '(.)(.?)')
local waiting_state, is_pinned = listens == '1' and 'listening' or 'polling', protection == 'p'
local protected = protection ~= '-' and run('protected.lua')
local general -- Built by the first request that needs it.
local satisfied -- The last `any` that was granted. Those with the same token come together.

local replies = {}
for i = 1, #keys / 2 do
  local name, queue = keys[2 * i - 1], keys[2 * i]
  local verb, id, terms = ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  local token = #verb > 7 and match(verb, '^any .*')
  if token then verb = 'try' end
  local ok, reply, value = true, nil, nil
  if token and token == satisfied then
    reply = {'busy'}
  elseif general and general.opened[name] then -- Redis does not have its latest state yet.
    reply = verb == 'sweep' and 1
  else
    ok, reply, value = pcall(short_cut, name, queue, verb, id, terms, waiting_state, is_pinned,
      protected, read_clock)
  end
  if ok and not reply then
    general = general or run('general.lua')
    ok, reply = pcall(general.serve, name, queue, verb, id, terms, value)
  end
  if token and type(reply) == 'number' then satisfied = token end
  replies[i] = ok and reply or run('failure.lua', reply)
end
for i = 1, general and #replies or 0 do
  local cause = general.close(keys[2 * i - 1])
  if cause then replies[i] = run('failure.lua', cause) end
end
return replies[2] and replies or replies[1]
