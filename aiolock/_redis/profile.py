"""What a connection is talking to. It is learned once, and everything else reads this record.

Nothing but scripting is required of a server. What it does not tell is None, and taken as unsafe.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from redis import exceptions

from .._model import clock, timing
from .._model.names import MARKER
from .connection import Command, Connection
from .failures import Unsupported, is_missing, raise_unless_ready
from .memory import Memory, memory_of
from .script import SCRIPT_HASH
from .server import Server

OLDEST = (6, 0)

# Tells one server process from another. The address of a table does so without any permission, but
# only where the system randomises addresses.
_WHICH_SERVER = b"""local info = tostring(redis.pcall('INFO', 'server'))
return tostring(redis) .. (info:match('run_id:%w+') or '')"""
_PROBES = 20  # Two equal shards pass for one server once in half a million connections.

# How often in a row a connection must work, and then be closed at an optional command, before
# that counts as the server's answer and not as a flaky network. It depends on what it did before.
_HANG_UPS_TO_BELIEVE = {True: 1, None: 6, False: 20}


@dataclass(frozen=True, slots=True)
class Replica:
    """An entry of INFO. Some servers give no offset."""

    host: str
    port: int
    online: bool
    offset: int | None
    silent_for: int


@dataclass(slots=True)
class Profile:
    memory: Memory
    key: bytes | None  # As given to `connect`.
    round_trip: float
    info: dict[str, str] = field(default_factory=dict)
    has_info: bool = False  # Whether INFO can be sent. `info` may have come through a script.
    has_wait: bool | None = None
    has_script: bool = True
    hangs_up: bool = False  # It closes the connection on all but PING and scripts.
    one_server: bool = False  # It is proven that all keys are on the same server.
    behind_proxy: bool = False  # No proof was found where it was looked for.
    in_process: bool = False  # A fake, which cannot restart or evict.
    fingerprint: bytes | None = None  # Differs between processes, but may repeat after a restart.
    counted_replicas: int = 0  # Those that answered a WAIT, where INFO does not list them.

    @property
    def version(self) -> tuple[int, ...] | None:
        with suppress(KeyError, ValueError):
            return tuple(map(int, self.info["redis_version"].split(".")))
        return None

    @property
    def identity(self) -> str | None:
        """It changes with a restart or a promotion. One shard's says nothing about the others."""
        if self.behind_proxy or "run_id" not in self.info:
            return None
        return f"{self.info['run_id']} {self.info.get('master_replid')}"

    @property
    def process(self) -> str | bytes | None:
        """If this differs between two connections, they lead to different servers."""
        return self.info["run_id"] if self.identity else self.fingerprint

    @property
    def age(self) -> int | None:
        known = self.identity and "uptime_in_seconds" in self.info
        return int(self.info["uptime_in_seconds"]) if known else None

    @property
    def is_replica(self) -> bool | None:
        return self.info["role"] != "master" if "role" in self.info else None

    @property
    def policy(self) -> str | None:
        return self.info.get("maxmemory_policy")

    @property
    def memory_limited(self) -> bool | None:
        return self.info["maxmemory"] != "0" if "maxmemory" in self.info else None

    @property
    def had_replicas(self) -> bool:
        """A primary keeps a backlog for an hour after its last replica has left."""
        return self.info.get("repl_backlog_active") == "1" and not self.replicas

    @property
    def replicas(self) -> list[Replica]:
        entries = [text for key, text in self.info.items() if _is_replica_entry(key)]
        return [_parse_replica(text) for text in entries]

    def update(self, info: bytes) -> None:
        """Take in sections of INFO."""
        lines = info.decode(errors="replace").splitlines()
        fields = dict(line.split(":", 1) for line in lines if ":" in line)
        if "role" in fields:
            self.info = {key: text for key, text in self.info.items() if not _is_replica_entry(key)}
        self.info |= fields


async def connect(server: Server, key: bytes | None) -> tuple[Connection, Profile]:
    """Open a connection, and learn what it leads to.

    `key` is one that the user may touch, or None if several names will never share a call.
    """
    connection = await server.connect()
    memory, hang_ups = memory_of(connection.address), 0
    try:
        while True:
            if hang_ups:
                # Commands that every proxy has, and more of them than were cut off. If these fail
                # too, the network is to blame.
                await connection.attempt(*[("PING",)] * _PROBES, *_probes(key))
                profile = await _ask_by_script(connection, memory, key)
                if hang_ups > _HANG_UPS_TO_BELIEVE[memory.hangs_up]:
                    profile.hangs_up, profile.has_wait = True, False
                    break
            try:
                profile = await _ask(connection, memory, key)
                break
            except exceptions.ConnectionError:
                if not connection.error:
                    raise
            hang_ups += 1
            connection = await server.connect()
        memory.hangs_up, profile.in_process = profile.hangs_up, connection.in_process
        _check_version(profile)
    except BaseException:
        connection.close()
        raise
    return connection, profile


async def _ask(connection: Connection, memory: Memory, key: bytes | None) -> Profile:
    start = clock.now()
    info, client_id, cached, *servers = replies = await connection.attempt(
        ("INFO",), ("CLIENT", "ID"), ("SCRIPT", "EXISTS", SCRIPT_HASH), *_probes(key)
    )
    profile = Profile(memory, key, clock.now() - start, has_script=cached != [0])
    raise_unless_ready(replies)
    # A proxy may forward INFO, or any other command that has no key, to one of its shards.
    same = bool(servers) and all(type(each) is bytes and each == servers[0] for each in servers)
    profile.one_server = same and type(client_id) is int
    profile.behind_proxy = bool(servers) and not profile.one_server
    profile.fingerprint = servers[0] if same else None
    if type(info) is bytes:
        profile.has_info = True
        profile.update(info)
    if "role" not in profile.info or profile.replicas:
        await try_wait(connection, profile)
    return profile


async def _ask_by_script(connection: Connection, memory: Memory, key: bytes | None) -> Profile:
    """This describes only the shard that has `key`."""
    start = clock.now()
    replies = await connection.attempt(info_by_script(key, "default"))
    profile = Profile(memory, key, clock.now() - start, behind_proxy=True)
    raise_unless_ready(replies)
    if type(replies[0]) is bytes:
        profile.update(replies[0])
    return profile


async def try_wait(connection: Connection, profile: Profile) -> None:
    """Where INFO does not list the replicas, this also counts them, by waiting for too many."""
    too_many = 0 if "role" in profile.info else 1000
    (reply,) = await connection.attempt(("WAIT", too_many, int(timing.REPLICA_COUNT_WITHIN * 1000)))
    if type(reply) is int:
        profile.has_wait, profile.counted_replicas = True, reply
    elif isinstance(reply, Exception) and is_missing(reply):
        profile.has_wait = False


def info_by_script(key: bytes | None, section: str) -> Command:
    return ("EVAL", "return redis.pcall('INFO', ARGV[1])", 1, key or MARKER, section)


def key_on_any_shard(key: bytes) -> bytes:
    """A random key that the same ACL rules allow. A hash tag would choose the shard."""
    return key.partition(b"{")[0] + MARKER + secrets.token_hex(4).encode()


def _probes(key: bytes | None) -> list[Command]:
    """Scripts on keys that would be spread over the shards. They touch none of them."""
    count = _PROBES if key else 0
    return [("EVAL", _WHICH_SERVER, 1, key_on_any_shard(key or b"")) for _ in range(count)]


def _check_version(profile: Profile) -> None:
    # Other servers report the Redis whose commands they began with, beside their own version.
    products = {key for key in profile.info if key.endswith("_version")}
    is_redis = products <= {"redis_version", "gcc_version"}
    if is_redis and (profile.version or OLDEST) < OLDEST:
        found, oldest = profile.info["redis_version"], ".".join(map(str, OLDEST))
        raise Unsupported(f"Redis {found} is too old for aiolock; upgrade it to {oldest} or later")


def _is_replica_entry(key: str) -> bool:
    return key.startswith("slave") and key[5:].isdigit()


def _parse_replica(text: str) -> Replica:
    fields = dict(part.partition("=")[::2] for part in text.split(","))

    def number(name: str) -> int | None:
        return int(fields[name]) if fields.get(name, "").isdigit() else None

    return Replica(
        host=fields.get("ip", ""),
        port=number("port") or 0,
        online=fields.get("state", "online") in ("online", "stable_sync"),
        offset=number("offset"),
        # Where there is no offset, `lag` is not a time.
        silent_for=(number("lag") or 0) if "offset" in fields else 0,
    )
