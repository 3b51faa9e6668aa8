import os
import shutil
from pathlib import Path

import pytest

import aiolock
from tests.support.workers import ROOT

from .checker import check
from .run import run
from .topologies import TOPOLOGIES


@pytest.mark.parametrize("topology", TOPOLOGIES)
async def test_the_guarantees_hold_under_faults(topology, tmp_path):
    history = await run(topology, tmp_path, seed=1, seconds=5)
    assert check(history) == []
    assert history.acquisitions > 100
    assert history.faults
    assert history.sightings


async def test_a_broken_lock_is_caught(tmp_path, monkeypatch):
    """The workers import a copy of the package whose script takes a name that is not free."""
    copy = shutil.copytree(Path(aiolock.__file__).parent, tmp_path / "broken" / "aiolock")
    script = copy / "_redis" / "protocol.lua"
    assert ", 'NX'" in script.read_text(), "the script has changed, so this mutation must too"
    script.write_text(script.read_text().replace(", 'NX'", ""))
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    monkeypatch.setenv("PYTHONPATH", f"{copy.parent}{os.pathsep}{ROOT}")

    history = await run("standalone", tmp_path, seed=1, seconds=1, workers=2, faults=False)
    assert "overlap" in {violation.kind for violation in check(history)}
