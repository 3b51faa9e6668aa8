"""Everything that knows about connections, keys on the wire and Lua."""
