-- Writes a name's key with its expiry, also on Redis 6.0. This is a part of protocol.lua.

local name, value, expiry = ...
if redis.pcall('SET', name, value, 'PXAT', expiry).err then
  redis.call('SET', name, value)
  redis.call('PEXPIREAT', name, expiry)
end
