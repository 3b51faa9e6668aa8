-- The reply to a request that has raised an error. This is a part of protocol.lua.

local cause = ...
if type(cause) == 'table' and cause.refused then return {'refused', cause.refused} end
local text = type(cause) == 'table' and cause.err or tostring(cause)
-- Redis 6 wraps the text, as in "@user_script: 7: -OOM command not allowed".
return {'error', match(text, '^@user_script: ?%d+: %-?(.-)%s*$') or text}
