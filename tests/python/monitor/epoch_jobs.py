"""Loops as people write them. Those with epochs have 4, of 6 batches each."""

import itertools
import sys
import threading
import time
import weakref
from pathlib import Path

import torch
import torch._inductor.cudagraph_trees  # torch corrupts the heap when a thread that imported it ends.
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset
from training import Learner, loader, mebibytes

EPOCHS = range(4)


def endlessly(batches):
    while True:
        yield from batches


def reading_ahead(batches):
    """As accelerate wraps a loader, to know which batch is the last."""
    iterator = iter(batches)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


class Stream(IterableDataset):
    def __init__(self, length=None):
        self.length = length

    def __iter__(self):
        return itertools.islice(((torch.ones(4),) for _ in itertools.count()), self.length)


def job_plain():
    learner, batches = Learner(), loader(6)
    for _ in EPOCHS:
        learner.train(batches)


def job_validation_before_within_and_after():
    learner, batches, held_out = Learner(), loader(6), loader(9)
    learner.validate(held_out)
    learner.validate(held_out)
    for _ in EPOCHS:
        for index, batch in enumerate(batches):
            learner.step(batch)
            if index % 2:
                learner.validate(held_out)
        learner.validate(held_out)
        learner.validate(batches)


def job_phases_share_one_loop():
    learner, phases = Learner(), {"train": loader(6), "validate": loader(3)}
    for _ in EPOCHS:
        for phase, batches in phases.items():
            for batch in batches:
                if phase == "train":
                    learner.step(batch)


def job_peeking():
    learner, batches = Learner(), loader(6)
    kept = iter(batches)
    next(kept)
    for _ in EPOCHS:
        for batch in batches:
            next(iter(batches))
            learner.step(batch)
        next(iter(batches))


def job_short_loader_cycled_inside():
    learner, batches, other = Learner(), loader(6), endlessly(loader(2))
    for _ in EPOCHS:
        for batch in batches:
            learner.backward(next(other))
            learner.step(batch)


def job_long_loader_cycled_inside():
    learner, batches, other = Learner(), loader(6), itertools.cycle(loader(100))
    for _ in EPOCHS:
        for batch in batches:
            learner.backward(next(other))
            learner.step(batch)


def job_inner_loader_restarted_by_hand():
    learner, batches, other = Learner(), loader(6), loader(4)
    iterator = iter(other)
    for _ in EPOCHS:
        for batch in batches:
            try:
                extra = next(iterator)
            except StopIteration:
                iterator = iter(other)
                extra = next(iterator)
            learner.backward(extra)
            learner.step(batch)


def job_zipped_loaders():
    learner, batches, short, long = Learner(), loader(6), endlessly(loader(4)), itertools.cycle(loader(99))
    for _ in EPOCHS:
        for batch, _, _ in zip(batches, short, long, strict=False):
            learner.step(batch)


def job_zipped_with_a_cycling_iterator():
    class Forever:
        def __init__(self, batches):
            self.batches, self.iterator = batches, iter(batches)

        def __iter__(self):
            return self

        def __next__(self):
            for batch in self.iterator:
                return batch
            self.iterator = iter(self.batches)
            return next(self.iterator)

    learner, batches, other = Learner(), loader(6), Forever(loader(2))
    for _ in EPOCHS:
        for batch, _ in zip(batches, other, strict=False):
            learner.step(batch)


def job_two_loaders_in_turn():
    learner, first, second = Learner(), loader(4), loader(2)
    for _ in EPOCHS:
        for batch in first:
            learner.step(batch)
        for batch in second:
            learner.step(batch)


def job_loader_made_anew():
    learner = Learner()
    for _ in EPOCHS:
        learner.train(loader(6))
        learner.validate(loader(3))


def job_persistent_workers_left_by_break():
    learner, batches = Learner(), loader(20, num_workers=1, persistent_workers=True)
    for _ in EPOCHS:
        learner.train(itertools.islice(batches, 6))


def job_workers_that_call_a_model():
    def collate(rows):
        for row in rows * 50:
            torch.nn.Identity()(row)
        return (torch.ones(2, 4),)

    learner, batches = Learner(), loader(6, num_workers=1, collate_fn=collate)
    for _ in EPOCHS:
        learner.train(batches)


def job_wrapped_loader():
    learner, batches = Learner(), loader(6)
    for _ in EPOCHS:
        learner.train(reading_ahead(batches))


def job_loader_of_unknown_length():
    learner, batches = Learner(), DataLoader(Stream(12), batch_size=2)
    for _ in EPOCHS:
        learner.train(batches)


def job_only_loader_is_cycled():
    learner, batches = Learner(), endlessly(loader(6))
    for _ in range(24):
        learner.step(next(batches))


def job_one_batch():
    learner, batches = Learner(), loader(1)
    for _ in EPOCHS:
        learner.train(batches)


def job_one_batch_read_ahead():
    learner, batches = Learner(), loader(1)
    for _ in EPOCHS:
        learner.train(reading_ahead(batches))


def job_accumulation():
    learner, batches = Learner(), loader(6)
    for _ in EPOCHS:
        for index, batch in enumerate(batches):
            learner.backward(batch)
            if index % 3 == 2:
                learner.update()


def job_accumulation_over_the_whole_pass():
    learner, batches, held_out = Learner(), loader(6), loader(3)
    for _ in EPOCHS:
        for batch in batches:
            learner.backward(batch)
        learner.update()
        learner.validate(held_out)


def job_no_optimizer():
    model, batches, held_out = torch.nn.Linear(4, 1), loader(6), loader(3)
    for _ in EPOCHS:
        for (x,) in batches:
            model(x).sum().backward()
        for (x,) in held_out:
            model(x)


def job_marks_every_second_pass():
    import caulk

    learner, batches = Learner(), loader(3)
    learner.train(batches)
    caulk.epoch()
    for _ in EPOCHS:
        learner.train(batches)
        learner.train(batches)
        caulk.epoch()


def job_marks_and_no_loader():
    import caulk

    learner = Learner()
    for _ in EPOCHS:
        for _ in range(40):
            learner.step()
        caulk.epoch()


def job_no_loader():
    learner = Learner()
    for _ in range(100):
        learner.step()


def job_caulk_and_a_variable_named_epoch():
    source = "import caulk\nfor epoch in range(4):\n for _ in range(6): learner.step()"
    exec(compile(source, __file__, "exec"), {"learner": Learner()})


def job_loop_with_no_loader():
    learner, held_out = Learner(), loader(3)
    learner.validate(held_out)
    for epoch in range(1, 5):
        for _ in range(6):
            learner.step()
        learner.validate(held_out)
        (lambda: epoch)()
    learner.validate(held_out)


def job_loop_named_by_its_total():
    learner, num_epochs = Learner(), 4
    for _i in range(num_epochs):
        for _ in range(6):
            learner.step()


def job_loop_that_counts_by_itself():
    learner, epoch = Learner(), 0
    while epoch < 4:
        for _ in range(6):
            learner.step()
        epoch += 1


def job_loop_left_by_break():
    learner = Learner()
    for epoch in range(100):
        for _ in range(6):
            learner.step()
        if epoch == 3:
            break


def job_loop_in_folds():
    for _fold in range(2):
        learner = Learner()
        for _epoch in range(2):
            pass
        for epoch in range(2):  # noqa: B007
            for _ in range(6):
                learner.step()


def job_loop_with_updates_by_hand():
    model = torch.nn.Linear(4, 1)
    for epoch in range(4):  # noqa: B007
        for _ in range(6):
            model(torch.ones(4)).sum().backward()
            model.weight.data -= 0.1 * model.weight.grad
    model(torch.ones(4))


def job_thousands_of_tiny_epochs():
    learner = Learner()
    for epoch in range(3000):  # noqa: B007
        learner.step()


def job_epochs_within_rounds_of_experience():
    learner = Learner()
    for _ in range(25):
        learner.model(torch.ones(4))
        for epoch in range(4):  # noqa: B007
            learner.step()


def job_one_epoch():
    learner, batches, epochs = Learner(), loader(100), 1
    for _ in range(1, epochs + 1):
        learner.train(batches)


def job_updates_by_hand():
    model = torch.nn.Linear(4, 1)
    for _ in range(100):
        model(torch.ones(4)).sum().backward()


def job_two_optimizers():
    first, second, third = Learner(), Learner(), Learner()
    for _ in range(20):
        for learner in (first, second, third):
            learner.step()


def job_endless_pass():
    learner = Learner()
    learner.train(itertools.islice(DataLoader(Stream(), batch_size=2), 100))


def job_one_pass():
    Learner().train(loader(100))


def job_new_iterator_for_each_step():
    learner, batches = Learner(), loader(6)
    for _ in range(100):
        learner.step(next(iter(batches)))


def job_validation_but_no_training_loader():
    learner, held_out = Learner(), loader(3)
    for _ in range(10):
        for _ in range(10):
            learner.step()
        learner.validate(held_out)


def job_inference():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    for _ in range(100):
        model(torch.ones(4))


def job_long_inference():
    """Returns whether torch ever had a global module hook."""
    model, was_hooked = torch.nn.Sequential(*[torch.nn.ReLU() for _ in range(99)]), False
    for _ in range(100):
        model(torch.ones(4))
        was_hooked |= bool(torch.nn.modules.module._global_forward_pre_hooks)
    return was_hooked


def job_two_models():
    encoder, decoder, head = torch.nn.ReLU(), torch.nn.ReLU(), torch.nn.ReLU()
    for _ in range(20):
        for model in (encoder, decoder, head):
            model(torch.ones(4))


def job_optimizers_come_and_go():
    from caulk._epochs.finder import EpochFinder

    stepped, heard, weight, used = EpochFinder.stepped, [], torch.ones(1, requires_grad=True), []
    EpochFinder.stepped = lambda *arguments: (heard.append(1), stepped(*arguments))[1]
    for _ in range(100):
        used.append(torch.optim.SGD([weight], 0.1))  # So that none has the address of an earlier one.
        for _ in range(200):
            used[-1].step()
    return len(heard)


def job_compiled_module():
    model, kept = torch.compile(torch.nn.Linear(4, 4), backend="eager"), []
    for _ in repeat_until_reported(lambda report: '"leak"' in report):
        model(torch.ones(4))
        kept.append(mebibytes(0.125))


def job_compiled_function():
    model, kept = torch.nn.Linear(4, 4), []
    model(torch.ones(4))  # It warms up with calls that are heard.
    predict = torch.compile(lambda x: model(x), backend="eager")
    for _ in repeat_until_reported(lambda report: report.count('source":"time"') >= 5):
        predict(torch.ones(4))
        kept.append(mebibytes(0.125))


def job_no_modules():
    next(iter(loader(2)))  # A forked child only starts its clock at a sign of work.
    kept = []
    for _ in repeat_until_reported(lambda report: report.count('source":"time"') >= 7):
        kept.append(mebibytes(0.125))


def repeat_until_reported(is_enough):
    from caulk._native import ledger

    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        yield
        time.sleep(0.01)
        try:
            with open(ledger.identity().path) as report:
                if is_enough(report.read()):
                    return
        except FileNotFoundError:
            pass


def job_hooks_leave_no_trace():
    """Returns what was kept alive, and whether the sampler was asked for anything but indices."""

    class Counted(Sampler):
        lengths_asked = 0

        def __iter__(self):
            return iter(range(12))

        def __len__(self):
            Counted.lengths_asked += 1
            return 12

    class Rows(TensorDataset):
        def __len__(self):
            askers.add(Path(sys._getframe(1).f_code.co_filename).name)
            callers.add(sys._getframe(2).f_code.co_name)
            return super().__len__()

    askers, callers = set(), set()
    Learner().train(DataLoader(Rows(torch.randn(100, 4))))
    learner = Learner()
    batches = DataLoader(TensorDataset(torch.randn(12, 4)), batch_size=2, sampler=Counted())
    random_state = torch.get_rng_state()
    for _ in EPOCHS:
        learner.train(batches)
    drawn = torch.rand(1).item()
    torch.set_rng_state(random_state)
    for _ in EPOCHS:
        torch.empty((), dtype=torch.int64).random_()  # The loader's own seed.
    parts = {"model": learner.model, "optimizer": learner.optimizer, "loader": batches}
    references = {name: weakref.ref(part) for name, part in parts.items()}
    del parts, learner, batches
    return {
        "alive": [name for name, reference in references.items() if reference() is not None],
        "lengths_asked": Counted.lengths_asked,
        "length_asked_by": [sorted(askers), sorted(callers)],
        "same_random_numbers": drawn == torch.rand(1).item(),
        "threads": threading.active_count(),
    }
