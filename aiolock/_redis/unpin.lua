-- The verb `sweep`. This is a part of protocol.lua.
--
-- With its expiry back, a queue goes when its last ticket expires, which may be at once. The key
-- was found by its name alone, so it may be of another type or version.

local unexpired = format('[h%016d', now + 1)
if redis.pcall('ZLEXCOUNT', queue, unexpired, '(i') == 0 and call('PTTL', queue) == -1 then
  local ends = match(call('ZRANGE', queue, '0', '0')[1], '^aiolock:1 %d+ %d+ (%d+) %d+$')
  if ends then call('PEXPIREAT', queue, ends) end
end
return 1
