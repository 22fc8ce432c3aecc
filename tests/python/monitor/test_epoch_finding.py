import pytest
from monitor.scenarios import run_scenarios


@pytest.fixture(scope="module")
def jobs(run_job):
    return run_scenarios(run_job, "epoch_jobs.py")


def shape(job):
    assert job.result != "the job failed", job.stderr
    return [(span["epoch_source"], span["epoch"], span["steps"]) for span in job.spans]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("plain", 6),
        ("validation_before_within_and_after", 6),
        ("phases_share_one_loop", 6),
        ("peeking", 6),
        ("short_loader_cycled_inside", 6),
        ("long_loader_cycled_inside", 6),
        ("inner_loader_restarted_by_hand", 6),
        ("zipped_loaders", 6),
        ("zipped_with_a_cycling_iterator", 6),
        ("two_loaders_in_turn", 6),
        ("loader_made_anew", 6),
        ("persistent_workers_left_by_break", 6),
        ("workers_that_call_a_model", 6),
        ("wrapped_loader", 6),
        ("loader_of_unknown_length", 6),
        ("only_loader_is_cycled", 6),
        ("one_batch", 1),
        ("one_batch_read_ahead", 1),
        ("accumulation", 2),
        ("accumulation_over_the_whole_pass", 1),
        ("no_optimizer", 0),
    ],
)
def test_an_epoch_ends_when_the_training_loader_starts_again(jobs, name, steps):
    assert shape(jobs[name]) == [("dataloader", number, steps) for number in range(4)]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("loop_with_no_loader", 6),
        ("loop_named_by_its_total", 6),
        ("loop_that_counts_by_itself", 6),
        ("loop_left_by_break", 6),
        ("loop_in_folds", 6),
        ("caulk_and_a_variable_named_epoch", 6),
        ("loop_with_updates_by_hand", 0),
    ],
)
def test_with_no_loader_an_epoch_is_an_iteration_of_the_loop_over_epochs(jobs, name, steps):
    assert shape(jobs[name]) == [("loop", number, steps) for number in range(4)]


def test_tiny_iterations_share_records_and_are_all_counted(jobs):
    numbers = [number for _, number, _ in shape(jobs["thousands_of_tiny_epochs"])]
    assert (numbers[:100], numbers[-1]) == (list(range(100)), 2999)
    assert len(numbers) < 3000


def test_each_epoch_prints_one_line(jobs):
    lines = jobs["plain"].stderr.splitlines()
    assert [line.split("  ")[0] for line in lines] == [f"caulk: epoch {number}" for number in range(4)]


def test_marks_win_over_the_loader(jobs):
    expected = [("explicit", number, steps) for number, steps in enumerate([3, 6, 6, 6, 6])]
    assert shape(jobs["marks_every_second_pass"]) == expected


def test_windows_wait_for_a_mark_that_the_code_mentions(jobs):
    assert shape(jobs["marks_and_no_loader"]) == [("explicit", number, 40) for number in range(4)]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("no_loader", "steps"),
        ("endless_pass", "steps"),
        ("one_pass", "steps"),
        ("new_iterator_for_each_step", "steps"),
        ("validation_but_no_training_loader", "steps"),
        ("epochs_within_rounds_of_experience", "steps"),
        ("one_epoch", "steps"),
        ("inference", "forward"),
        ("long_inference", "forward"),
        ("updates_by_hand", "forward"),
    ],
)
def test_a_job_without_epochs_gets_windows_that_lengthen(jobs, name, source):
    lengths = [2] * 4 + [4] * 4 + [8] * 4 + [16, 16, 12]
    assert shape(jobs[name]) == [(source, number, length) for number, length in enumerate(lengths)]
    assert "caulk: window 0 (2 " in jobs[name].stderr


@pytest.mark.parametrize("name", ["two_optimizers", "two_models"])
def test_windows_end_at_the_same_optimizer_or_model(jobs, name):
    lengths = [steps for _, _, steps in shape(jobs[name])]
    assert len(lengths) > 4
    assert all(length % 3 == 0 for length in lengths[1:-1])


def test_calls_are_counted_with_no_module_hook(jobs):
    assert jobs["long_inference"].result is False


@pytest.mark.parametrize(("name", "source"), [("compiled_module", "forward"), ("compiled_function", "time")])
def test_compiled_inference_gets_windows_and_a_verdict(jobs, name, source):
    assert shape(jobs[name])[-1][0] == source
    assert jobs[name].findings("leak")[0]["holder"] == "kept[*]"


def test_a_window_that_awaits_a_bygone_optimizer_does_not_park_every_step(jobs):
    job = jobs["optimizers_come_and_go"]
    assert len(job.spans) > 8
    assert job.result < 20_000 / 10


def test_a_job_without_models_gets_windows_of_time(jobs):
    job = jobs["no_modules"]
    assert {source for source, _, _ in shape(job)} == {"time"}
    assert [leak["memory"] for leak in job.findings("leak")] == ["host"]


def test_hooks_keep_nothing_alive_and_change_nothing(jobs):
    assert jobs["hooks_leave_no_trace"].result == {
        "alive": [],
        "lengths_asked": 0,
        "length_asked_by": [["sampler.py"], ["__iter__"]],
        "same_random_numbers": True,
        "threads": 2,  # The main thread, and the one that runs the job.
    }


def test_a_forked_child_ends_its_own_report(jobs):
    (last,) = jobs["plain"].of_kind("exit")
    assert (last["epochs"], last["steps"], last["exception"]) == (4, 24, None)


def test_the_last_epoch_ends_with_its_loop_or_else_at_exit(jobs):
    assert [span["final"] for span in jobs["plain"].spans] == [False] * 4
    assert [span["final"] for span in jobs["loop_left_by_break"].spans] == [False, False, False, True]
