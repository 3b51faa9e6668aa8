"""Users' options, checked once and turned into a claim."""

import math
import reprlib
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, TypedDict

from . import timing
from .ids import owner_suffix
from .info import WHOLE as WHOLE

Duration = float | timedelta

MAX_PERMITS = 10**9
MAX_LABEL = 200

_INSTEAD = {
    "timeout": "ttl= for how long the lock outlives a dead holder, or wait= for how long to wait",
    "blocking": "wait=0 to try once, or wait=None to wait for ever",
    "blocking_timeout": "wait=",
    "sleep": "RedisStore(client, backoff=Backoff(...))",
}


class LockOptions(TypedDict, total=False):
    """Keyword options of every primitive. Durations are seconds or a `timedelta`."""

    ttl: Duration
    """How long the lock outlives a dead holder. Default 30."""
    wait: Duration | None
    """How long to wait: 0 tries once, None waits for ever. Default 60, or 0 with `min_hold`."""
    renew: bool
    """Whether the watchdog renews the lease. Default True."""
    on_lost: Literal["cancel", "raise"]
    """Whether losing the lease stops the block (the default) or lets it finish."""
    max_hold: Duration | None
    """End the lease this long after entry."""
    min_hold: Duration
    """Keep the name taken this long from the grant, even if the holder leaves early."""
    reentrant: bool
    """Let a task nest this lock inside its own hold of the name."""
    label: str | None
    """Short text for operators and metrics."""
    owner: str | None
    """Short text that says who holds or waits, such as a user. It is never in metrics."""


@dataclass(frozen=True, slots=True)
class Claim:
    """What a primitive asks for. Mutex, reader and permit differ only in weight and limit."""

    weight: int
    limit: int
    ttl: float
    wait: float | None
    renew: bool
    cancel_on_loss: bool
    max_hold: float | None
    min_hold: float
    reentrant: bool
    label: str | None
    owner: str | None
    id_suffix: bytes
    margin: float  # the lease ends this long before Redis frees the name
    terms: bytes  # for the script, with a gap for the process that asks


def shown(value: object) -> str:
    """A value for an error message, cut short whatever its size."""
    if isinstance(value, int) and value.bit_length() > 128:  # `repr` refuses the largest.
        return f"a number of about {round(value.bit_length() * math.log10(2)):,} digits"
    try:
        return reprlib.repr(value)
    except ValueError:  # It contains such a number.
        return f"a {type(value).__name__}"


def seconds(option: str, value: object, *, least: float = 0, most: float = timing.MAX_TTL) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be seconds or a timedelta, not {shown(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.nan
    if not least <= number <= most:
        raise ValueError(
            f"{option} must be from {least:g} to {most:.0f} seconds, not {shown(value)}"
        )
    return number


def patience(wait: object) -> float | None:
    return None if wait is None else seconds("wait", wait, most=math.inf)


def count(option: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option} must be a whole number, not {shown(value)}")
    if not least <= value <= MAX_PERMITS:
        raise ValueError(f"{option} must be from {least} to {MAX_PERMITS:,}, not {shown(value)}")
    return value


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {shown(value)}")
    return value


def _text(option: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{option} must be a str, not {shown(value)}")
    if value and len(value) > MAX_LABEL:
        raise ValueError(f"{option} has {len(value)} characters; the limit is {MAX_LABEL}")
    return value


def milliseconds(length: float) -> int:
    return math.ceil(length * 1000)


def as_reader(writer: Claim) -> Claim:
    ttl, min_hold, _, rest = writer.terms.split(b" ", 3)
    return replace(writer, weight=1, terms=b" ".join((ttl, min_hold, b"1", rest)))


def make_claim(weight: int, limit: int, options: LockOptions) -> Claim:
    try:
        return _cached_claim(weight, limit, **options)
    except TypeError:  # perhaps only the cache's complaint about an unhashable value
        pass
    return _claim(weight, limit, **options)


def _claim(weight: int, limit: int, /, **options: Any) -> Claim:
    for option in options.keys() - LockOptions.__annotations__.keys():
        advice = _INSTEAD.get(option, "one of " + ", ".join(LockOptions.__annotations__))
        raise TypeError(f"{option[:40]}= is not a lock option; use {advice}")

    ttl = seconds("ttl", options.get("ttl", timing.DEFAULT_TTL), least=timing.MIN_TTL)
    min_hold = seconds("min_hold", options.get("min_hold", 0))
    on_lost = options.get("on_lost", "cancel")
    if on_lost not in ("cancel", "raise"):
        raise ValueError(f"on_lost must be 'cancel' or 'raise', not {shown(on_lost)}")

    max_hold = options.get("max_hold")
    if max_hold is not None:
        max_hold = seconds("max_hold", max_hold, least=0.001)
        if on_lost == "raise":
            raise ValueError("max_hold stops the block, so it cannot go with on_lost='raise'")
        ttl = min(ttl, timing.longest_ttl(max_hold))

    label, owner = _text("label", options.get("label")), _text("owner", options.get("owner"))
    numbers = b"%d %d %d %d" % (milliseconds(ttl), milliseconds(min_hold), weight, limit)
    return Claim(
        weight=weight,
        limit=limit,
        ttl=ttl,
        wait=patience(options.get("wait", 0 if min_hold else timing.DEFAULT_WAIT)),
        renew=flag("renew", options.get("renew", True)),
        cancel_on_loss=on_lost == "cancel",
        max_hold=max_hold,
        min_hold=min_hold,
        reentrant=flag("reentrant", options.get("reentrant", False)),
        label=label,
        owner=owner,
        id_suffix=owner_suffix(owner),
        margin=timing.margin(ttl),
        terms=numbers + b" %b " + encode(label or "").replace(b"%", b"%%"),
    )


def encode(text: str) -> bytes:
    """UTF-8 whatever the client's encoding, so that differently set-up clients still exclude."""
    return text.encode("utf-8", "surrogatepass")


_cached_claim = lru_cache(maxsize=1024, typed=True)(_claim)
