"""The pool shares the driver with NCCL, other libraries and their graphs, and must not get in their way."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.any_torch


def run(run_job, *names, **env):
    env |= {"SIMGPU_DEVICES": 2, "SIMGPU_BACKING": 0, "SIMGPU_WSL": 1, "NCCL_GRAPH_REGISTER": None}
    script = Path(__file__).with_name("neighbours.py")
    outcomes = run_job(script, *names, gpu=True, caulk=None, env=env).result()

    def of(name, *said):
        stderr, *result = outcomes[name]
        assert result, stderr
        assert all(words in stderr for words in said) if said else "caulk" not in stderr, stderr
        return result[0]

    return of


@pytest.fixture(scope="module")
def outcome(run_job):
    return run(run_job)


def test_another_librarys_capture_survives_and_fences_resume_after_it(outcome):
    assert outcome("foreign_captures") == [[0, True]] * 3


def test_a_capture_holds_every_device_until_it_ends_or_its_stream_is_destroyed(outcome):
    assert outcome("captures_that_fail") == [0, 0, True]


def test_an_event_that_a_capture_put_off_is_recorded_before_its_stream_is_destroyed(outcome):
    assert outcome("a_reader_destroyed_during_a_capture") == [1, 0, 0]


def test_blocks_that_are_withheld_for_a_graph_serve_their_own_stream(outcome):
    assert len(set(outcome("a_capture_at_every_step"))) == 1


def test_freed_blocks_that_a_foreign_graph_uses_go_to_no_other_stream(outcome):
    reserved, others = outcome("tensors_in_a_foreign_graph")
    assert reserved == others + 2 * 64


def test_nor_do_those_of_a_stream_that_joined_the_capture(outcome):
    reserved, others = outcome("a_workspace_on_a_stream_that_joins")
    assert reserved == others + 64


def test_a_capture_does_not_wait_for_good_while_another_device_maps(outcome):
    assert outcome("a_capture_beside_another_devices_mapping") == [True, 0]


def test_a_block_comes_back_from_another_devices_per_thread_stream(outcome):
    assert outcome("a_reader_on_another_devices_per_thread_stream") == 0


def test_a_free_does_not_wait_for_a_thread_that_grants_access_or_unmaps(outcome):
    assert outcome("frees_beside_mapping") == [True] * 3


def test_nccl_is_told_not_to_register_unless_the_user_has_chosen_or_nothing_is_pooled(outcome):
    names = ("", "_chosen", "_in_a_file", "_when_watching")
    assert [outcome(f"registration{name}") for name in names] == ["0", "1", "unset", "unset"]


def test_a_thread_that_made_the_pool_grow_has_a_context(outcome):
    assert outcome("contexts") == [True, True]


def test_further_streams_with_few_blocks_take_few_addresses(outcome):
    assert outcome("many_streams") <= 10


def test_device_not_ready_is_out_of_memory(outcome):
    assert outcome("not_ready") == ["OutOfMemoryError", "OutOfMemoryError", None]


def test_an_engine_that_needs_legacy_ipc_gets_pytorchs_allocator(outcome):
    assert outcome("engine_before_torch", "watch mode", "vLLM") == ["watch", ["cuMemAlloc"]]
    assert outcome("engine_after_torch", "not pooling", "SGLang") == ["pool", ["cuMemAlloc"]]


def test_sizes_that_never_repeat_take_no_more_than_expandable_segments(outcome):
    for ours, theirs in zip(outcome("wandering"), outcome("wandering_expandable"), strict=True):
        assert ours <= theirs


def test_a_driver_without_fences_costs_at_most_a_part_filled_page_on_each_stream(run_job, outcome):
    older = run(run_job, "wandering", SIMGPU_WITHOUT="cuCtxRecordEvent")("wandering")
    for ours, theirs, streams in zip(older, outcome("wandering_expandable"), [1, 4], strict=True):
        assert ours <= theirs + streams * (32 << 20)
