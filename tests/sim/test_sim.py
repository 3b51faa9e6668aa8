import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from .breaks import BREAKS, PROTECTIONS, SCRIPT, Break, simulate_with
from .faults import FAULTS
from .workload import KINDS
from .world import simulate


def test_the_guarantees_hold_for_every_claim_and_fault():
    totals = Counter()
    for seed in range(14):
        result = simulate(seed)
        assert not result.violation, f"to see why: python -m tests.sim --replay {seed}"
        totals += result.counts
    assert [each.__name__ for each in (*KINDS, *FAULTS) if not totals[each.__name__]] == []
    assert totals["acquisitions"] > 1000


def test_a_handshake_held_up_by_a_partition_does_not_delay_a_later_release():
    assert not simulate(1569).violation


def test_a_renewal_by_hand_that_outlasts_its_lease_leaves_no_orphan():
    assert not simulate(332).violation


def test_a_waiter_that_is_granted_and_adopted_in_one_call_is_not_out_of_order():
    assert not simulate(514).violation


@pytest.mark.parametrize("name", BREAKS)
def test_a_deliberate_break_is_caught(name):
    bug, results = BREAKS[name], (simulate_with(name, seed) for seed in range(60))
    caught = next((r for r in results if r.violation and r.violation.rule == bug.rule), None)
    assert caught
    if name in PROTECTIONS:  # The loss of data must not be enough by itself.
        assert not simulate(caught.seed, only=bug.only.split()).violation


def test_a_stale_break_is_refused():
    with pytest.raises(LookupError, match="stale"):
        Break("exclusion", SCRIPT, "a line that is gone", "").apply("return 1")


def test_a_seed_replays_the_same_trace_in_another_process():
    simulate_with("no_margin", 0)  # a world that fails must leave nothing behind for the next
    replay = subprocess.run(
        [sys.executable, "-m", "tests.sim", "--replay", "3"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout.splitlines() == simulate(3, trace=True).trace
    assert all(word in replay.stdout for word in ("FAULT", "asks", "enters", "leaves"))
