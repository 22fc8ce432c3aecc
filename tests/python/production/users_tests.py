"""Tests as a user would write them, which `test_checks.py` runs. Each name says what must come of it."""

import collections
import functools
import gc
import os
import unittest

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import caulk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
kept = []
runs = collections.Counter()


def mebibytes(count):
    return torch.ones(count * 2**20, dtype=torch.uint8, device=DEVICE)


class Learner:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).to(DEVICE)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history = []

    def predict(self, rows=3):
        return self.model(torch.ones(rows, 4, device=DEVICE))

    def step(self, rows=3):
        loss = self.predict(rows).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


@pytest.fixture
def learner():
    return Learner()


# Leaks.


@pytest.mark.caulk
def test_fails_on_a_global_that_gains_at_each_run():
    kept.append(torch.ones(8, device=DEVICE))


@pytest.mark.caulk
def test_fails_on_a_fixture_that_gains_at_each_run(learner):
    learner.history.append(learner.predict())


@pytest.mark.caulk
def test_fails_on_a_running_total_that_dies_with_the_test(learner):
    total = 0
    for _ in range(6):
        total += learner.step()


@pytest.mark.caulk
def test_fails_on_predictions_that_keep_their_graphs(learner):
    outputs = []
    for _ in range(6):
        outputs.append(learner.predict())


def test_fails_on_a_block_that_gains_at_each_step(learner):
    with caulk.check():
        for _ in range(10):
            learner.step()
            learner.history.append(mebibytes(1))


def test_fails_on_a_block_that_gains_once_in_several_steps(learner):
    with caulk.check():
        for _ in range(5):
            for _ in DataLoader(range(3)):
                learner.step()
            learner.history.append(mebibytes(2))


def test_fails_on_a_tensor_that_grows_at_each_epoch():
    cache = torch.ones(1, 256, device=DEVICE)
    with caulk.check():
        for _ in range(6):
            cache = torch.cat([cache, cache[:1]])
            caulk.epoch()


def test_fails_on_a_single_block_that_adds_to_a_list(learner):
    with caulk.check():
        learner.history.append(mebibytes(1))


def make_garbage():
    cycle = [mebibytes(16)]
    cycle.append(cycle)


@pytest.fixture
def late_collector():
    """Leaves garbage as an earlier test may, and gives a call that collects the fourth time."""
    gc.disable()
    make_garbage()
    calls = iter(range(100))
    yield lambda: next(calls) == 3 and gc.collect()
    gc.enable()


@pytest.mark.caulk
def test_fails_on_a_leak_amid_garbage(late_collector):
    kept.append(mebibytes(1))
    make_garbage()
    late_collector()


def test_fails_on_a_peak_amid_garbage(late_collector):
    with caulk.check(limit="4MiB", leaks=False):
        for _ in range(5):
            late_collector()
        mebibytes(8)


class TestUnit(unittest.TestCase):
    @pytest.mark.caulk
    def test_fails_on_a_leak_in_a_unittest(self):
        kept.append(mebibytes(1))

    @pytest.mark.caulk
    def test_fails_on_its_own_assertion_in_a_unittest(self):
        runs["unittest"] += 1
        self.fail(f"run {runs['unittest']}")


# Limits.


@pytest.mark.caulk(limit="4 mb")
def test_fails_on_a_brief_peak(learner):
    learner.step()
    mebibytes(16)  # More than a workspace of cuBLAS, which some versions of torch make for each call.
    learner.step()


def test_passes_a_limit_above_what_was_there_before():
    before = mebibytes(8)
    with caulk.check(limit=2 * 2**20, leaks=False):
        kept.append(mebibytes(2))
    del before


# Warm-up, and other things that are not leaks.


@pytest.mark.caulk(limit="64MiB")
def test_passes_a_step_that_makes_optimizer_state(learner):
    learner.step()


@pytest.mark.caulk
def test_passes_a_model_that_is_built_and_trained_and_logged():
    learner, losses = Learner(), []
    for rows in (2, 3, 4, 5, 900, 7, 8, 9, 10):
        losses.append(learner.step(rows).detach())


@functools.cache
def mask(length):
    return torch.ones(length, 1024, device=DEVICE)


@pytest.mark.caulk
def test_passes_a_warm_up_of_seven_runs():
    runs["warm-up"] += 1
    mask(min(runs["warm-up"], 7))


@pytest.mark.caulk
def test_passes_outputs_that_are_gathered_to_be_compared(learner):
    with torch.no_grad():
        outputs = [learner.predict() for _ in range(6)]
    assert len(outputs) == 6


def test_passes_a_buffer_that_is_still_filling(learner):
    replay = collections.deque(maxlen=100)
    with caulk.check():
        for _ in range(6):
            learner.step()
            replay.append(mebibytes(1))


def test_passes_what_each_epoch_lets_go(learner):
    def epoch(steps):
        outputs, total = [], 0
        for _ in range(steps):
            total += learner.step()
            outputs.append(mebibytes(1))

    with caulk.check():
        for steps in (5, 6, 7):
            epoch(steps)


def test_passes_cycles_that_wait_for_the_collector():
    with caulk.check():
        for _ in range(6):
            cycle = [mebibytes(1)]
            cycle.append(cycle)
            caulk.epoch()


def test_passes_a_single_block_that_only_sets_things_up():
    with caulk.check():
        learner, cache = Learner(), {}
        cache["mask"] = mebibytes(1)
        [batch] = DataLoader([(torch.ones(4), torch.ones(4))], num_workers=1)
        loss = learner.step()
    assert (len(batch), loss.shape) == (2, ())


def test_passes_a_few_bytes_that_are_kept_once(learner):
    with caulk.check():
        learner.history.append(torch.ones(8, device=DEVICE))


@pytest.mark.caulk(repeat=False)
def test_passes_a_test_that_can_run_only_once(tmp_path):
    (tmp_path / "once").mkdir()


@pytest.mark.caulk
def test_passes_after_five_runs():
    runs["plain"] += 1


def test_passes_with_the_allocator_and_the_reports_as_they_were():
    assert runs["plain"] == 5
    for _ in range(2):
        caulk.epoch()
    assert bool(caulk.metrics()) == ("CAULK" in os.environ)


# Mistakes.


@pytest.mark.caulk
def test_fails_on_its_own_assertion():
    kept.append(mebibytes(1))
    assert kept == []


@pytest.mark.caulk("2GiB")
def test_fails_on_a_positional_argument():
    pass


@pytest.mark.caulk(limt="2GiB")
def test_fails_on_a_misspelt_option():
    pass


@pytest.mark.caulk(limit="2 gigs")
def test_fails_on_a_bad_size():
    pass


@pytest.mark.caulk
def test_fails_on_a_nested_check():
    with caulk.check():
        pass
