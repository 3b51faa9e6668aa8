"""The Lua protocol on its own, against a model and by a clock that the tests set."""
