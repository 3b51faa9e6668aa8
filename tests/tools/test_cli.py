"""The command, as a real process."""

import asyncio
import json
import os
import signal
import subprocess
import sys

from aiolock import AsyncRedisLock
from tests.support.servers import HOST, Monitored, Replicated
from tests.support.waiting import line_up, queued, visit


async def start(url, *words):
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "aiolock",
        *words,
        stdout=pipe,
        stderr=pipe,
        env=os.environ | {"REDIS_URL": url},
    )


async def finish(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def aiolock(url, *words):
    return await finish(await start(url, *words))


def alive(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


async def test_run_passes_on_words_fence_and_status_with_no_shell(server):
    script = 'echo "$AIOLOCK_FENCE" "$@"; exit 7'
    words = ["run", "name", "--ttl", "5", "--", "sh", "-c", script, "sh", "$HOME; *", "--", "--url"]
    status, out, err = await aiolock(server.url, *words)
    fence, rest = out.split(" ", 1)
    assert (status, rest, err) == (7, "$HOME; * -- --url\n", "")
    assert int(fence) > 0
    assert server.keys() == []


def test_run_passes_on_open_descriptors(server):
    script = '"$0" -m aiolock --url "$1" run name -- cat <(echo hello)'
    assert subprocess.check_output(["bash", "-c", script, sys.executable, server.url]) == b"hello\n"


async def test_each_failure_has_its_status_and_one_line(redis, server, tmp_path):
    async def fails(*words, url=server.url):
        status, out, err = await aiolock(url, *words)
        assert (out, err.count("\n"), err[:9]) == ("", 1, "aiolock: ")
        assert "hunter2" not in err
        return status

    async with AsyncRedisLock(redis, "name"):
        assert await fails("run", "--wait", "0", "name", "--", "true") == 75
    assert await fails("-u", "redis://:hunter2@host", "ls") == 2
    assert await fails("-a", "hunter2", "ls") == 2
    assert await fails("run", "name", "--", str(tmp_path / "missing")) == 127
    assert await fails("run", "name", "--", str(tmp_path)) == 126
    assert await fails("run", "--max-hold", "0.1", "name", "--", "sleep", "60") == 70
    assert await fails("run", "--ttl", "-1", "name", "--", "true") == 2
    assert await fails("run", "name", "true") == 2
    assert await fails("break", "name") == 1
    assert await fails("ls", url="") == 2
    assert await fails("ls", url=f"redis://:hunter2#x@{HOST}") == 2
    assert await fails("ls", url=f"redis://user:hunter2@{HOST}:{server.port}") == 69
    assert server.keys() == []
    server.kill()
    assert await fails("run", "name", "--", "true") == 69


async def test_run_forwards_signals_and_holds_until_the_command_ends(server):
    script = "trap 'echo caught; exit 3' TERM; echo ready; while :; do sleep 0.05; done"
    process = await start(server.url, "run", "name", "--", "sh", "-c", script)
    await process.stdout.readline()
    process.terminate()
    assert (await finish(process))[:2] == (3, "caught\n")
    assert server.keys() == []


async def test_a_signal_while_waiting_gives_up_the_place(redis, server):
    async with AsyncRedisLock(redis, "name"):
        process = await start(server.url, "run", "name", "--", "echo", "ran")
        await queued(redis, "name", 1)
        process.terminate()
        assert await finish(process) == (128 + signal.SIGTERM, "", "")
        assert server.keys() == [b"name"]


async def test_on_loss_the_whole_group_is_gone_before_the_next_holder_enters(redis, server):
    script = "trap '' TERM; sleep 60 & echo $!; wait"
    process = await start(server.url, "run", "--ttl", "3", "name", "--", "sh", "-c", script)
    grandchild = int(await process.stdout.readline())
    assert (await aiolock(server.url, "break", "name"))[0] == 0
    async with AsyncRedisLock(redis, "name"):
        assert not alive(grandchild)
    assert (await finish(process))[0] == 70


async def test_ls_and_show_align_escape_and_give_json(redis, server):
    name = "lock:\x1b[2J\n鍵"
    await redis.set("lock:foreign", "secret")
    async with AsyncRedisLock(redis, name, label="\x07bell") as lease:
        (waiter,) = await line_up(redis, name, [visit(AsyncRedisLock(redis, name))])
        _, table, _ = await aiolock(server.url, "ls", "lock:*")
        _, shown, _ = await aiolock(server.url, "show", name)
        (listed,) = json.loads((await aiolock("", "ls", "--json", "--url", server.url))[1])
        one = json.loads((await aiolock("", "--url", server.url, "show", "--json", name))[1])
    await waiter
    header, ours, foreign = table.splitlines()
    assert ours.startswith(r"lock:\x1b[2J\n鍵")
    assert header.index("MODE") == ours.index("exclusive") + 1 == foreign.rindex("foreign")
    assert r"\x07bell" in shown
    assert "waiter 1" in shown
    assert all(line.isprintable() and "secret" not in line for line in (table + shown).splitlines())
    for document in (listed, one):
        assert (document["name"], document["holders"][0]["fence"]) == (name, lease.fence)
        assert len(document["waiters"]) == 1


async def test_break_leaves_a_foreign_key(redis, server):
    await redis.set("name", "secret")
    status, _, err = await aiolock(server.url, "break", "--now", "name")
    assert (status, "foreign" in err, await redis.get("name")) == (1, True, b"secret")


async def diagnose(url, *words):
    status, out, _ = await aiolock(url, "doctor", "--json", *words)
    return status, {finding["check"]: finding["status"] for finding in json.loads(out)}


async def test_doctor_names_what_to_change(server):
    server.admin.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    status, out, _ = await aiolock(server.url, "doctor")
    assert status == 1
    assert "volatile-lru" in out
    assert "noeviction" in out
    server.admin.config_set(
        "maxmemory-policy", "noeviction", "appendonly", "yes", "appendfsync", "always"
    )
    status, checks = await diagnose(server.url)
    assert (status, set(checks.values())) == (0, {"ok"})
    assert server.keys() == []


async def test_doctor_checks_the_users_rights():
    with Replicated(1) as group:
        rules = ["on", ">p", "~app:*", "resetchannels", "+@all", "-wait"]
        group.primary.admin.execute_command("ACL", "SETUSER", "app", *rules)
        url = group.url.replace("//", "//app:p@")
        _, checks = await diagnose(url)
        assert [checks[c] for c in ("ACL rights", "channels", "replicas")] == [
            "fail",
            "warn",
            "fail",
        ]
        group.primary.admin.execute_command("ACL", "SETUSER", "app", "-@dangerous")
        status, checks = await diagnose(url, "--prefix", "app:")
        assert (status, checks["ACL rights"], checks["eviction"]) == (0, "ok", "unknown")


async def reaches(url):
    inner = [sys.executable, "-m", "aiolock", "ls", "--json"]
    status, out, err = await aiolock(url, "run", "name", "--", *inner)
    assert (status, err) == (0, "")
    assert [lock["name"] for lock in json.loads(out)] == ["name"]
    assert (await diagnose(url))[0] == 0


async def test_it_reaches_tls_and_unix_sockets(tls):
    server, ca = tls
    await reaches(f"rediss://{HOST}:{server.port2}?ssl_ca_certs={ca}")
    await reaches(f"unix://{server.socket}")


async def test_it_reaches_a_cluster(cluster):
    await reaches(cluster.url)


async def test_it_reaches_a_primary_behind_sentinel():
    with Monitored(1) as group:
        await reaches(group.url)
        assert "redis+sentinel" in (await aiolock(group.sentinels[0].url, "ls"))[2]
