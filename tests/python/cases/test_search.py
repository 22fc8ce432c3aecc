"""The search for holders, on NumPy arrays in this process. It needs neither torch nor the ledger's hooks."""

import collections
import dataclasses
import functools
import gc
import itertools
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from cases.holdings import BUDGET, NOW, Batches, Pair, Plain, Slotted

from caulk._holders.grouping import Grouping
from caulk._holders.objects import frame_variables
from caulk._holders.search import weigh

pytestmark = pytest.mark.any_torch


@pytest.fixture
def batches():
    return Batches()


def closure(items):
    def count():
        return len(items)

    return count


def with_default(items):
    def record(value, seen=items):
        seen.append(value)

    return record


def generator(items):
    yield len(items)


def failure(items):
    def check(rows):
        raise ValueError

    try:
        check(items)
    except ValueError as error:
        del items
        return error


def cycled(items):
    again = itertools.cycle(iter(items))
    collections.deque(itertools.islice(again, len(items) + 1), maxlen=0)
    return again


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (list, "kept[*]"),
        (collections.deque, "kept[*]"),
        (lambda items: {"train": [], "val": items}, "kept['val'][*]"),
        (lambda items: {f"epoch{index}": item for index, item in enumerate(items)}, "kept[*]"),
        (lambda items: [{"step": 1, "logits": item} for item in items], "kept[*]['logits']"),
        (lambda items: [Pair(0, item) for item in items], "kept[*].right"),
        (lambda items: [item[3:5] for item in items], "kept[*]"),
        (Plain, "kept.items[*]"),
        (lambda items: Slotted(Plain(items)), "kept.items.items[*]"),
        (lambda items: Plain(items).__init__, "kept.__self__.items[*]"),
        (lambda items: functools.partial(print, rows=items), "kept.keywords['rows'][*]"),
        (closure, "kept -> count() -> items[*]"),
        (with_default, "kept -> record() -> seen[*]"),
        (generator, "kept -> generator() -> items[*]"),
        (failure, "kept.__traceback__ -> check() -> rows[*]"),
        (cycled, "kept[*]"),
    ],
)
def test_a_path_is_spelt_as_source_would_spell_it(batches, wrap, path):
    kept = wrap(batches.each_epoch())
    (holder,) = batches.holders()
    assert (holder.path, holder.growth, holder.origin) == (path, "collection", "user")
    del kept


def test_a_class_attribute_is_named_by_its_class(batches):
    class Report:
        rows = batches.each_epoch()

    report = Report()
    assert batches.paths() == ["Report.rows[*]"]
    del report


def test_a_loop_variable_does_not_rename_what_it_points_into(batches):
    history = {"val": batches.each_epoch()}
    for values in history.values():
        assert values
    assert batches.paths() == ["history['val'][*]"]


def test_a_variable_of_another_thread_is_found(batches):
    started, done = threading.Event(), threading.Event()

    def work():
        backlog = batches.each_epoch()
        started.set()
        done.wait()
        return backlog

    thread = threading.Thread(target=work)
    thread.start()
    started.wait()
    try:
        assert batches.paths() == ["backlog[*]"]
    finally:
        done.set()
        thread.join()


def test_a_long_linked_list_has_a_short_path(batches):
    node = None
    for index in range(300):
        node = Plain(node)
        node.array = batches.one(1 + index * NOW // 300)
    longest = max(batches.search().holdings, key=lambda holding: len(holding.blocks))
    assert (longest.holder.path, longest.holder.growth) == ("node.items...array", "chain")
    assert len(longest.blocks) > 290


def test_blocks_that_there_was_no_time_to_name_are_still_to_be_explained(batches, monkeypatch):
    name_holders = Grouping.holdings

    def with_no_time(grouping):
        grouping._budget.ran_out, grouping._budget.spent = True, lambda: True
        return name_holders(grouping)

    monkeypatch.setattr(Grouping, "holdings", with_no_time)
    kept = batches.each_epoch()
    answer = batches.search()
    assert (answer.complete, answer.holdings, len(answer.unclaimed)) == (False, [], len(kept))


def test_separate_variables_from_separate_epochs_are_no_collection(batches):
    first, second, third = batches.one(1), batches.one(2), batches.one(3)
    assert {(holder.path, holder.growth) for holder in batches.holders()} == {
        (name, "slots") for name in ("first", "second", "third")
    }
    del first, second, third


def test_a_container_tells_its_bound(batches):
    replay = collections.deque(batches.each_epoch(), maxlen=120)
    (holder,) = batches.holders()
    assert (holder.container.entries, holder.container.limit) == (len(replay), 120)


def test_a_cycle_is_garbage_and_is_not_collected(batches):
    gc.collect()
    gc.disable()
    try:
        parent = Plain(batches.each_epoch())
        parent.child = Slotted(parent)
        witness = weakref.ref(parent)
        del parent
        (holder,) = batches.holders()
        assert holder.origin == "garbage"
        assert {step.name for step in holder.cycle} == {"child", "items"}
        assert witness() is not None
    finally:
        gc.enable()


def test_a_cycle_that_only_a_running_loop_holds_is_not_garbage(batches):
    def ring():
        node = Plain(batches.each_epoch())
        node.me = node
        return [None, node]

    for _ in ring():
        assert [holder.origin for holder in batches.holders()] == ["unnamed"]
        break


def test_no_code_of_the_jobs_runs(batches):
    calls = []

    def spy(name):
        return lambda *_: calls.append(name) or 0

    special = [
        "__len__",
        "__iter__",
        "__getitem__",
        "__eq__",
        "__hash__",
        "__bool__",
        "__repr__",
        "__getattribute__",
    ]
    meta = type(
        "Meta", (type,), {name: spy(name) for name in [*special, "__instancecheck__"] if name != "__hash__"}
    )
    members = {name: spy(name) for name in [*special, "__getattr__", "items", "keys", "copy", "__reversed__"]}
    members |= {name: property(spy(name)) for name in ("__class__", "maxlen", "base", "nbytes", "shape")}
    outer, table = meta("Outer", (), dict(members))(), meta("Table", (dict,), dict(members))()
    queue, array = (type("Sub", (base,), members) for base in (collections.deque, np.ndarray))
    object.__setattr__(outer, "table", table)
    dict.__setitem__(table, "rows", queue(item.view(array) for item in batches.each_epoch()))
    del table
    calls.clear()

    assert batches.paths() == ["outer.table['rows'][*]"]
    weigh()
    assert calls == []


def test_nothing_is_kept_and_nothing_is_collected(batches):
    rows, local = batches.each_epoch(), Plain(None)
    witnesses = [weakref.ref(each) for each in (local, *rows)]
    before = [sys.getrefcount(each) for each in (rows, local, rows[0])]
    collections_before = [generation["collections"] for generation in gc.get_stats()]
    gc.disable()
    try:
        answer = batches.search(census={})
        assert not gc.isenabled()
        assert [sys.getrefcount(each) for each in (rows, local, rows[0])] == before
        assert [generation["collections"] for generation in gc.get_stats()] == collections_before
        del rows, local
        assert [witness() for witness in witnesses] == [None] * len(witnesses)
    finally:
        gc.enable()
    assert answer.holdings


def test_a_search_that_is_cut_short_says_so_and_proves_no_garbage(batches):
    parent = Plain(batches.each_epoch())
    parent.me = parent
    answer = batches.search(seconds=1e-6)
    assert not answer.complete
    assert all(holding.holder.origin != "garbage" for holding in answer.holdings)


def test_a_holder_in_the_middle_of_a_large_container_is_found(batches):
    samples = [[index] for index in range(100_000)]
    samples[50_000].append(Plain(batches.each_epoch()))
    assert batches.paths() == ["samples[*][*].items[*]"]


def test_a_trail_leads_back_to_its_holder_and_nowhere_else(batches):
    trainer = Plain(Plain(batches.each_epoch()))
    (holder,) = batches.holders()
    trainer.items.items.append(batches.one())
    elsewhere = batches.one()
    answer = batches.search(trails=[holder.trail])
    assert [(each.holder.path, len(each.blocks)) for each in answer.holdings] == [
        ("trainer.items.items[*]", 6)
    ]
    assert [block.address for _, block in answer.unclaimed] == [elsewhere.ctypes.data]


def test_a_census_names_the_container_that_grew_and_not_the_largest(monkeypatch):
    def rows(count):
        return [{"name": f"item-{index:06}", "scores": [index + 0.5] * 8} for index in range(count)]

    monkeypatch.setattr("caulk._holders.search.search_seconds", lambda: BUDGET)
    state = Plain({"data": rows(30_000), "log": rows(1000)})
    counts, largest = weigh()
    assert largest[0].holder.path == "state.items['data']"
    added = rows(5000)
    true_size = sum(sys.getsizeof(each) for row in added for each in (row, *row.values(), row["scores"][0]))
    state.items["log"] += added
    del added
    grown = [mass for mass in weigh(counts)[1] if mass.holder.path.startswith("state")]
    assert [mass.holder.path for mass in grown] == ["state.items['log'][*]"]
    assert grown[0].gained == pytest.approx(true_size, rel=0.3)


def private_bytes():
    with open("/proc/self/smaps_rollup") as figures:
        return next(int(line.split()[1]) << 10 for line in figures if line.startswith("Private_Dirty"))


def bytes_copied_by_a_search(batches):
    batches.search()
    reader, writer = os.pipe()
    if (worker := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(0)
    try:
        before = private_bytes()
        assert batches.search().complete
        return private_bytes() - before
    finally:
        os.write(writer, b".")
        os.waitpid(worker, 0)


@pytest.mark.filterwarnings("ignore:This process")
def test_a_search_leaves_a_datasets_pages_shared_with_a_forked_worker(batches):
    rows = batches.each_epoch()
    del rows[:]
    # What other tests have imported is searched too.
    without_samples = bytes_copied_by_a_search(batches)
    samples = [[index + 0.5] for index in range(1_000_000)]  # About 100 MB.
    assert bytes_copied_by_a_search(batches) - without_samples < 15 * len(samples)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="from 3.14, the tuple is made only at the end")
def test_a_tuple_that_is_still_being_built_is_neither_read_nor_kept(batches):
    def arrays():
        yield batches.one()
        yield batches.one()
        answers.append(batches.search())
        yield from range(20)  # The tuple must be resized, which needs it to have one owner.

    answers = []
    assert len(tuple(arrays())) == 22
    assert answers[0].complete and not answers[0].unclaimed


def test_a_closed_generators_frame_has_no_variables(batches):
    running = generator(batches.each_epoch())
    next(running)
    frame = running.gi_frame
    assert [name for name, _ in frame_variables(frame)] == ["items"]
    running.close()
    frame.clear()
    assert frame_variables(frame) == []


PRIVATE = sys.intern("1791_eoR_enaJ"[::-1])


def with_attribute(owner, items):
    setattr(owner, PRIVATE, items)
    return owner


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda items: {PRIVATE: items}, "kept[*][*]"),
        (lambda items: {"val/loss": items}, "kept['val/loss'][*]"),
        (lambda items: {int(PRIVATE[-4:]): items}, "kept[*][*]"),
        (lambda items: with_attribute(Plain(None), items), "kept.*[*]"),
        (lambda items: with_attribute(closure(None), items), "kept.*[*]"),
        (lambda items: types.SimpleNamespace(**{PRIVATE: items}), "kept.*[*]"),
        (lambda items: types.SimpleNamespace(**{f"patient_{PRIVATE[-4:]}": items}), "kept.patient_*[*]"),
        (lambda items: collections.namedtuple(PRIVATE, [PRIVATE])(items), "kept.*[*]"),
        (lambda items: dataclasses.make_dataclass(PRIVATE, [PRIVATE], slots=True)(items), "kept.*[*]"),
        (lambda items: type(PRIVATE, (), {"rows": items}), "*.rows[*]"),
        (lambda items: collections.ChainMap({PRIVATE: items}), "kept." + "spam"[::-1] + "[*][*][*]"),
    ],
)
def test_a_name_that_came_from_data_is_starred(batches, wrap, path):
    kept = wrap(batches.each_epoch())
    (holder,) = batches.holders()
    assert holder.path == path
    assert PRIVATE[:4] not in repr(holder) and f"{PRIVATE[-4:]}'" not in repr(holder)
    del kept, holder
    gc.collect()


def test_a_global_that_came_from_data_is_starred(batches, monkeypatch):
    monkeypatch.setitem(globals(), PRIVATE, batches.each_epoch())
    (holder,) = batches.holders()
    assert holder.path == f"{__name__}.*[*]" and PRIVATE not in repr(holder.steps)


def test_a_cycle_and_an_example_name_no_data(batches):
    gc.disable()
    try:
        node = type(PRIVATE, (), {})()
        node.rows = [array.view([(PRIVATE, "f8")]) for array in batches.each_epoch()]
        for block, array in zip(batches.blocks, node.rows, strict=True):
            assert block.address == array.ctypes.data
        with_attribute(node, node)
        del node, array
        answer = batches.search()
    finally:
        gc.enable()
    assert answer.holdings[0].holder.cycle and PRIVATE not in repr(answer)
    gc.collect()


def test_a_dictionary_whose_keys_raise_costs_nothing(batches):
    class Key:
        def __hash__(self):
            assert not is_made
            return hash("rows")

        def __eq__(self, other):
            assert not is_made
            return False

    is_made = False
    owner = Plain(None)
    vars(owner).update({Key(): 1, Key(): 2, "rows": batches.each_epoch(), 10**5000: 3})
    del owner.items
    is_made = True
    assert batches.paths() == ["owner.rows[*]"]
