"""Recorded traces pass the simulator's safety audit through real PyTorch, and the benchmark judges fairly."""

import copy

import pytest

from benches.compare import placement, targets
from benches.compare.common import TRACES, trace_name

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]


@pytest.fixture(scope="module")
def results(run_command):
    run_command("true", gpu=True)  # Skips these tests under a torch that has no CUDA.
    cases = {trace_name(trace): (trace, placement.LAG) for trace in TRACES}
    chosen = {name: cases[name] for name in (targets.THRASHING_TRACE, targets.REPEATING_TRACE)}
    return placement.measure_all(chosen, ["caulk", "expandable"])


def test_audited_replays_need_no_more_memory_than_expandable_segments(results):
    for row in results.values():
        assert 1 <= row["caulk"]["peak"] <= row["expandable"]["peak"] + 0.01
        assert row["caulk"]["tight"]["ok"]


def test_the_pool_never_waits_while_there_is_room(results):
    assert targets.waits(targets.by_allocator(results)["caulk"]) == 0


def test_a_warm_loop_makes_no_driver_call(results):
    assert results[targets.REPEATING_TRACE]["caulk"]["roomy"]["late_calls"] == 0


def test_a_missed_target_is_shown_as_missed(results):
    worse = copy.deepcopy(results)
    for row in worse.values():
        row["caulk"] |= {"peak": 1.5, "smallest": 1.03, "tight": {"ok": False}}
        row["caulk"]["roomy"] |= {"stream_waits": 1, "late_calls": 1, "driver_ms": 1e6}
    assert [row.met for row in targets.rows({"placement": worse})] == [False] * 7
