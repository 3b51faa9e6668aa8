"""The package, installed outside the checkout as a user would. Run by `make test-package`."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.workers import ROOT

pytestmark = [pytest.mark.package, pytest.mark.timeout(600)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs(source, server, tmp_path):
    def run(program, *words):
        environment = os.environ | {"REDIS_URL": server.url}
        command = [tmp_path / "venv/bin" / program, *words]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "venv"])
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "-q", "--no-deps", ROOT)
        (package,) = tmp_path.glob("aiolock_redis-*.whl")
    run("pip", "install", "-q", package, "pytest")

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(example)
    assert "fence" in run("python", "example.py")
    assert run("aiolock", "run", "name", "--", "echo", "ran") == "ran\n"
    assert list(tmp_path.glob("venv/lib/*/site-packages/aiolock/py.typed"))

    (tmp_path / "test_unrelated.py").write_text("def test_it():\n    assert 1 + 1 == 2\n")
    assert "1 passed" in run("pytest", "test_unrelated.py")  # without the testing extra


def test_the_public_types_are_precise():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/apps/typed_caller.py"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0
