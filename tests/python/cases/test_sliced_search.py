"""A search in slices, between which the job runs."""

import collections
import ctypes
import gc
import threading
import time

import pytest
from cases.holdings import BUDGET, NOW, Batches, Plain, Slotted

from caulk._holders.search import weigh
from caulk._native import heap, slices

pytestmark = pytest.mark.any_torch


@pytest.fixture
def batches():
    return Batches()


class Slices:
    """Stands for the job, which runs `between` during each rest. Slices are in CPU time."""

    def __init__(self, monkeypatch):
        self.between = lambda: None
        self.rests = 0
        self._end = time.thread_time() + slices.SECONDS
        monkeypatch.setattr(slices, "time_left", lambda: self._end - time.thread_time())
        monkeypatch.setattr(slices, "rest", self._rest)

    def _rest(self, until_parked=False):
        self.rests += 1
        self.between()
        # The last is ample, so that a slow machine finds the same. `benches/search.py` times it.
        self._end = time.thread_time() + (BUDGET if until_parked else slices.SECONDS)


@pytest.fixture
def sliced(monkeypatch):
    return Slices(monkeypatch)


def test_slices_find_a_holder_deep_in_a_large_table_and_keep_nothing_between(batches, sliced):
    table = {index: [index] for index in range(1_000_000)}
    table[700_000].append(Plain(batches.each_epoch()))
    watched = [table, table[3], table[700_000], table[700_000][1].items, table[700_000][1].items[0]]
    watched = [ctypes.c_ssize_t.from_address(id(each)) for each in watched]  # Their reference counts.
    counts = set()
    sliced.between = lambda: counts.add(tuple(each.value for each in watched))
    sliced.between()
    assert batches.paths() == ["table[*][*].items[*]"]
    assert sliced.rests > 3 and len(counts) == 1


def test_slices_find_a_holder_that_an_inner_frame_had_only_for_a_while(batches, sliced, monkeypatch):
    def visit(callback):
        has_begun.set()
        may_end.wait()

    nearer = [[[index] for index in range(400)] for _ in range(2000)]
    trainer = Plain(Plain(Plain(Plain(Plain(batches.each_epoch())))))
    has_begun, may_end = threading.Event(), threading.Event()
    visitor = threading.Thread(target=lambda: visit(trainer.items.items.items.items))
    visitor.start()
    has_begun.wait()
    end_survey = heap.Walker.end_survey
    monkeypatch.setattr(
        heap.Walker, "end_survey", lambda self: (may_end.set(), visitor.join(), end_survey(self))
    )
    assert batches.paths() == ["trainer.items...[*]"]
    assert nearer and not visitor.is_alive()


def test_the_job_may_free_anything_between_slices(batches, sliced, monkeypatch):
    def rows():
        return [[[index], {"cell": (index, [])}] for index in range(700)]

    def churn():
        if sliced.rests < 40:
            for index in range(sliced.rests % 3, len(shelves), 3):
                shelves[index] = rows() if index % 2 else bytearray(b"\xff" * 100_000)

    monkeypatch.setattr(slices, "SECONDS", 0.002)
    shelves, kept = [rows() for _ in range(60)], batches.each_epoch()
    sliced.between = churn
    batches.search()
    assert sliced.rests > 10
    monkeypatch.setattr(slices, "SECONDS", 0.025)
    assert batches.paths() == ["kept[*]"]
    del kept


def test_slices_take_an_even_sample_of_a_large_holder_and_say_so(batches, sliced):
    kept = [batches.one(1 + index * NOW // 5000) for index in range(5000)]
    answer = batches.search()
    (holding,) = (each for each in answer.holdings if each.blocks)
    assert (holding.holder.path, answer.complete) == ("kept[*]", False)
    assert (holding.holder.container.entries, holding.holder.container.sampled) == (5000, len(holding.blocks))
    births = collections.Counter(block.epoch for _, block in holding.blocks)
    assert len(births) == NOW and max(births.values()) - min(births.values()) <= 2
    del kept


def test_slices_find_a_value_that_is_replaced_meanwhile(batches, sliced):
    def step():
        batches.blocks.clear()
        state.items = (batches.one(),)

    state = Plain(None)
    sliced.between = step
    step()
    answer = batches.search(list_again=lambda limit: {"python": batches.blocks})
    assert [each.holder.path for each in answer.holdings if each.blocks] == ["state.items[0]"]
    assert not answer.unclaimed


def test_slices_count_what_one_walk_counts(monkeypatch):
    monkeypatch.setattr("caulk._holders.search.search_seconds", lambda: BUDGET)
    data = {"log": [{"scores": [index + 0.5] * 8} for index in range(200_000)]}
    whole = weigh()[1][0]
    sliced = Slices(monkeypatch)
    in_slices = weigh()[1][0]
    assert sliced.rests > 2
    assert in_slices.holder.path == whole.holder.path == "data['log']"
    assert (in_slices.bytes, in_slices.objects) == pytest.approx((whole.bytes, whole.objects), rel=0.01)
    del data


def test_slices_prove_recent_garbage(batches, sliced):
    gc.disable()
    try:
        parent = Plain(batches.each_epoch())
        parent.child = Slotted(parent)
        del parent
        assert [holder.origin for holder in batches.holders()] == ["garbage"]
    finally:
        gc.enable()
