"""The search among real tensors: it finds what graphs keep, and disturbs nothing."""

from importlib.metadata import version
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def results(run_job):
    return run_job(Path(__file__).with_name("tensor_checks.py"), caulk=None).result()


def test_no_subclass_and_no_mode_is_called(results):
    assert results["subclasses_and_modes"] == [{"spy": 1, "output": 1}, 0]


@pytest.mark.skipif(version("torch").startswith(("2.8.", "2.9.")), reason="it hides what hooks have packed")
def test_saved_tensors_are_found_without_unpacking_or_recomputing(results):
    found = {"plain.grad_fn": 1, "packed.grad_fn": 1, "recomputed.grad_fn": 1}
    assert results["saved_tensors"] == [found, 0]


def test_a_lazy_copy_stays_lazy(results):
    assert results["copy_on_write"] == [{"original": 1}, True]


def test_awkward_tensors_neither_raise_nor_warn(results):
    assert results["awkward_tensors"] == {"base": 1, "inferred": 1, "leaf": 1, "leaf.grad": 1}


def test_a_modules_tables_are_left_out_of_paths(results):
    assert results["module_paths"] == {"model[0].mean": 1, "model[1].head.weight": 1}


def test_a_graph_that_was_walked_is_freed_with_its_tensor(results):
    assert results["graph_is_released"] == [{"loss.grad_fn": 1}, True]


def test_saved_tensors_are_not_read_while_a_backward_could_free_them(results):
    assert results["during_backward"] == [False, 1]


def test_no_other_thread_runs_while_tensors_and_graphs_are_read(results):
    assert results["nothing_releases_the_gil"] == [0, 0, 0]


def test_no_graph_is_read_while_another_thread_may_replace_a_node(results):
    assert results["operation_in_place_on_another_thread"] == [[False, False], [False, False], [True, True]]


def test_an_odd_tensor_costs_at_most_itself(results):
    found = {"odd[*]": 2, "odd[*]._values": 1, "odd[*].inner": 1, "plain": 1}
    assert results["odd_tensors"] == [found, 0, []]


def test_a_sparse_tensor_of_any_layout_holds_its_indices_and_values(results):
    found = {"coo": 5, "csr": 3, "csc": 3, "bsr": 1, "bsc": 1, "table.weight": 1, "table.weight.grad": 3}
    assert results["sparse_tensors"] == found


def test_an_array_of_objects_holds_its_entries_and_a_view_holds_its_base(results):
    assert results["arrays_of_objects"] == {"table": 1, "column": 2}


def test_a_modules_name_from_data_is_hidden_but_a_librarys_own_key_is_not(results):
    assert results["names_from_data"] == {"heads.*.weight": 1, "optimizer.state[*]['sum']": 1}


def test_a_lines_example_is_its_largest_block(results):
    assert results["example"] == [1 << 16]


def test_what_fills_memory_within_one_epoch_is_named_but_loaded_data_is_not(results):
    assert results["hoard"] == [[], [["leak", "outputs[*]", "outputs.append(batch + 1)"]]]
