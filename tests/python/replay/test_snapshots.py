"""Snapshots of every age and completeness, and files that only claim to be one."""

import gzip
import os
import pickle
import random
import sys
import zipfile

import pytest

from benches.compare.common import TRACES
from caulk._replay import text
from caulk._replay.estimate import ReplayError, estimate
from caulk._replay.snapshot import SnapshotError, histories

pytestmark = pytest.mark.any_torch

MIB = 1 << 20


def segment(address, *blocks, **fields):
    """Each block is its size in MiB, negative if it is free."""
    blocks = [
        {"size": abs(size) * MIB, "state": "inactive" if size < 0 else "active_allocated"} for size in blocks
    ]
    total = sum(block["size"] for block in blocks)
    return {
        "device": 0,
        "address": address * MIB,
        "total_size": total,
        "stream": 0,
        "blocks": blocks,
        **fields,
    }


def event(action, address, size):
    return {"action": action, "addr": address * MIB, "size": size * MIB, "stream": 0}


WARM = {
    "segments": [segment(0, 64, -192), segment(1000, -128)],
    "device_traces": [
        [
            event("free_requested", 64, 32),
            event("segment_alloc", 1000, 128),
            event("alloc", 1000, 128),
            event("free_completed", 64, 32),
            event("free_requested", 1000, 128),
            event("free_completed", 1000, 128),
            event("segment_free", 2000, 512),
            {"action": "snapshot"},
        ]
    ],
}


@pytest.fixture
def saved(tmp_path):
    def save(content, protocol=None):
        path = tmp_path / "schnappschuß.pickle"
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
        return path

    return save


def refusal(path):
    with pytest.raises(ReplayError) as raised:
        estimate(path)
    return str(raised.value)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_what_was_live_and_reserved_before_the_history_is_worked_out(saved, protocol):
    (found,) = estimate(saved(WARM, protocol))
    assert (found.snapshot.first_live, found.snapshot.first_reserved) == (96 * MIB, 768 * MIB)
    assert (found.replay.peak_live, found.snapshot.peak_reserved) == (224 * MIB, 896 * MIB)


@pytest.mark.parametrize("free", ["free", "free_requested"])
def test_a_history_with_no_completed_frees_frees_at_the_request(saved, free):
    trace = [event("alloc", 0, 64), event(free, 0, 64), event("alloc", 64, 64)]
    (found,) = estimate(saved({"segments": [segment(0, -64, 64)], "device_traces": [trace]}))
    assert (found.replay.allocations, found.replay.peak_live) == (2, 64 * MIB)


def test_a_bare_list_of_segments_gives_each_devices_last_moment_and_says_so(saved):
    first, second = estimate(saved([segment(0, 64, -64, 32), segment(500, 8, device=3)]))
    assert [(each.snapshot.device, each.replay.peak_live) for each in (first, second)] == [
        (0, 96 * MIB),
        (3, 8 * MIB),
    ]
    assert "has no history" in "\n".join(text.lines(first))


def test_a_graphs_pool_is_no_saving(saved):
    trace = [event("alloc", 500, 64), event("free_completed", 500, 64)]
    snapshot = {
        "segments": [segment(0, 64), segment(500, -256, segment_pool_id=(1, 0))],
        "device_traces": [trace],
    }
    (found,) = estimate(saved(snapshot))
    assert (found.replay.allocations, found.snapshot.private_reserved) == (1, 256 * MIB)
    assert "caulk would save nothing here." in text.lines(found)


def test_code_in_a_pickle_is_not_run(saved, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "asks for 'posix.mkdir'" in refusal(saved({"segments": [Runs()]}))
    assert not (tmp_path / "ran").exists()


def test_pickles_that_would_exhaust_stack_time_or_memory_are_refused(saved):
    def as_key(opcodes):
        return pickle.PROTO + b"\x04" + pickle.EMPTY_DICT + pickle.EMPTY_TUPLE + opcodes + b"Ns."

    assert "nested too deeply" in refusal(saved(as_key(pickle.TUPLE1 * 2_000_000)))
    # From 3.14 a tuple remembers its hash, so this one is read at once.
    cause = "too long" if sys.version_info < (3, 14) else "no 'segments'"
    assert cause in refusal(saved(as_key((pickle.DUP + pickle.TUPLE2) * 100)))
    assert "of memory" in refusal(saved(pickle.PROTO + b"\x04N" + pickle.LONG_BINPUT + b"\xff\xff\xff\x3f."))
    huge = saved(pickle.PROTO)
    os.truncate(huge, 3 << 30)
    assert "larger than 2.00 GiB" in refusal(huge)


def test_the_wrong_file_is_named_for_what_it_is(saved, tmp_path):
    whole = pickle.dumps(WARM)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", whole)
    assert "torch.save" in refusal(tmp_path / "model.pt")
    assert "unfinished pickle" in refusal(saved(whole[:-20]))
    assert "gunzip" in refusal(saved(gzip.compress(whole)))
    assert "no 'segments'" in refusal(saved({"weight": [1.0]}))
    assert "no allocations" in refusal(saved({"segments": [], "device_traces": [[]]}))
    assert "'total_size' is missing" in refusal(saved([{"address": 0}]))
    assert "caulk report" in refusal(saved(b'{"format": 1}\n'))
    assert "a folder" in refusal(tmp_path)
    assert refusal(tmp_path / "absent") == "No such file or directory"


def test_the_command_prints_a_refusal_in_one_line_and_fails(run_command, saved):
    job = run_command("caulk", "replay", saved(b"a 1 0 0\nf 2\n"), caulk=None, check=False)
    assert job.returncode == 1
    assert job.stderr.endswith('schnappschuß.pickle: line 2, "f 2", names a block that is not live\n')


def test_a_benchmark_trace_fits_a_device_two_percent_above_its_live_bytes():
    (found,) = estimate(next(trace for trace in TRACES if "fsdp" in trace.name))
    assert found.replay.peak_live <= found.replay.smallest_device <= 1.02 * found.replay.peak_live


def damaged(value, rng):
    if rng.random() < 0.02:
        return rng.choice([None, -1, 0, 2**70, 1.5, True, "alloc", "oom", b"", [], {}, [{}], (1,), {1: []}])
    if isinstance(value, dict):
        return {key: damaged(item, rng) for key, item in value.items() if rng.random() > 0.01}
    if isinstance(value, list):
        return [damaged(item, rng) for item in rng.choices(value, k=len(value))]
    return value


@pytest.mark.parametrize("count", [2_000, pytest.param(200_000, marks=pytest.mark.soak)])
def test_a_damaged_snapshot_is_refused_or_gives_a_sound_trace(tmp_path, count):
    rng, traces = random.Random(count), set()
    for _ in range(count):
        try:
            traces.update(history.trace for history in histories(damaged(WARM, rng)) if history.trace)
        except SnapshotError as error:
            assert str(error).startswith("it")
    assert len(traces) > 20
    for trace in traces:
        (tmp_path / "trace").write_text(trace)
        assert estimate(tmp_path / "trace")[0].replay.allocations == trace.count("a ")
