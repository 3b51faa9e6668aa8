-- Reads the waiter in `entry` into `is_callers` and the locals that begin with `its_`, and ends the
-- short cut if that waiter has expired or hung up. This is a part of protocol.lua.

local its_id, its_process, its_state, its_fence, its_expiry, its_terms, its_weight, its_limit =
  match(entry, '^(([^. ]*)[^ ]*) ([^ ]+) ([^ ]+) [^ ]+ ([^ ]+) ([^ ]+ [^ ]+ ([^ ]+) ([^ ]+) .*)',
    RECORD)
if its_expiry + 0 <= now then return end

-- The caller's own process is plainly alive. So is any, if the ACL forbids asking.
local is_callers = match(id, '^[^.]*') == its_process
if its_state == 'listening' and not is_callers
  and redis.pcall('PUBSUB', 'NUMSUB', CHANNEL .. its_process)[2] == 0 then return end
