"""From a user's name to its two Redis keys."""

from binascii import crc_hqx
from collections.abc import Iterable

from .errors import Name
from .options import encode, shown

MAX_NAME = 4096  # bytes, with the prefix
MARKER = b"~aiolock~"
_TILDE = MARKER[0]
_SLOT_BITS = 0x3FFF

Address = tuple[Name, bytes, bytes]  # the name as given, its key, its queue's key


def _slot_corrections() -> dict[int, int]:
    """For each change of Cluster slot, six octal digits that cause it in place of "000000".

    CRC16 is linear, so the effects of the digits' single bits combine by XOR.
    """
    corrections = {0: 0}
    for bit in (1 << n for n in range(18)):
        effect = (crc_hqx(b"%06o" % bit, 0) ^ crc_hqx(b"000000", 0)) & _SLOT_BITS
        if effect not in corrections:
            corrections |= {change ^ effect: digits | bit for change, digits in corrections.items()}
    return corrections


_SUFFIXES = {change: MARKER + b"%06o" % digits for change, digits in _slot_corrections().items()}


def address(prefix: bytes, name: Name) -> Address:
    if isinstance(name, str):
        key = prefix + (name.encode() if name.isascii() else encode(name))
    elif isinstance(name, bytes):
        key = prefix + name
    else:
        raise TypeError(f"a lock's name must be str or bytes, not {type(name).__name__}")
    if not name:
        raise ValueError("a lock's name must not be empty")
    if len(key) > MAX_NAME:
        raise ValueError(f"a lock's name has {len(key)} bytes; the limit is {MAX_NAME}")
    if _TILDE in key and MARKER in key:  # Looking for one byte is much quicker.
        raise ValueError(f"a lock's name must not contain {MARKER.decode()!r}: {shown(name)}")
    # A hash tag in the name puts both keys in one slot. Without one, the suffix does: wrapping
    # the name in braces would not work for "a{b" or "a{}b", and would escape ACL patterns.
    crc = crc_hqx(key, 0)
    return name, key, key + _SUFFIXES[(crc ^ crc_hqx(_SUFFIXES[0], crc)) & _SLOT_BITS]


def sorted_addresses(prefix: bytes, names: Iterable[Name], most: int) -> list[Address]:
    """Each name once, in the order of their keys."""
    if isinstance(names, str | bytes):
        raise TypeError(f"names must be a list of names, such as [{shown(names)}], not one name")
    by_key: dict[bytes, Address] = {}
    for number, name in enumerate(names, 1):
        if number > most:
            raise ValueError(f"this lock takes at most {most:,} names")
        found = address(prefix, name)
        by_key.setdefault(found[1], found)
    if not by_key:
        raise ValueError("names must not be empty")
    return [by_key[key] for key in sorted(by_key)]


def as_name(raw: bytes) -> Name:
    """Text where the bytes are UTF-8."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
