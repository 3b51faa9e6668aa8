"""Putting the Lua files together into one script, as protocol.lua describes."""

import hashlib
import re
from importlib.resources import files

_INCLUDE = re.compile(r"--#include (\S+)")
_RUN = re.compile(r"\brun\('(\S+?)'(?:, )?")
_CONSTANT = re.compile(r"^local ([A-Z_]+) = ('[^']*'|[\de]+)\n", re.MULTILINE)


def _read(name: str) -> str:
    """A file with its parts filled in, and without comments, indentation or blank lines."""
    source = files(__package__).joinpath(name).read_text(encoding="utf-8")
    source = _INCLUDE.sub(lambda part: _read(part[1]), source)
    lines = (line.partition("--")[0].strip() for line in source.splitlines())  # No string has one.
    source = "\n".join(filter(None, lines))
    source = source.replace("\nrun(", "\ndo end run(")  # Or it would call the line before it.
    return _RUN.sub(lambda part: f"(function(...) {_read(part[1])} end)(", source)


def _fill_in_constants(source: str) -> str:
    values = dict(_CONSTANT.findall(source))
    return re.sub(rf"\b({'|'.join(values)})\b", lambda n: values[n[1]], _CONSTANT.sub("", source))


SCRIPT = _fill_in_constants(_read("protocol.lua")).encode()
SCRIPT_HASH = hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode()
