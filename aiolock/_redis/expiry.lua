-- When a name's key expires, also on Redis 6. This is a part of protocol.lua.

local name = ...
local expiry = redis.pcall('PEXPIRETIME', name)
return type(expiry) == 'number' and expiry or run('clock.lua').expiry(name)
