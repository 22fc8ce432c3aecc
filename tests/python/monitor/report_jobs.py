"""Jobs whose reports are read: leaks that come and go, workers, unexplained memory and faults."""

import ctypes
import warnings

import numpy as np
import torch
import torch._inductor.cudagraph_trees  # torch corrupts the heap when a thread that imported it ends.
from torch.utils.data import DataLoader, Dataset, RandomSampler
from tqdm import tqdm
from training import MIB, Learner, loader, mebibytes

from caulk._epochs import windows
from caulk._native import ledger

SURVIVORS = []
TABLE = {}


def train(epochs, after_epoch=lambda epoch: None, batches=None):
    learner, batches = Learner(), batches or loader(3)
    for epoch in range(epochs):
        learner.train(batches)
        after_epoch(epoch)


def job_leak_in_a_local():
    learner, batches, history = Learner(), loader(3), []
    for _ in range(7):
        for batch in batches:
            learner.step(batch)
            history.append(mebibytes(1))


def job_local_leak_shown_by_the_last_epoch():
    learner, batches, history = Learner(), loader(3), []
    for epoch in tqdm(range(4), disable=True):  # noqa: B007
        learner.train(batches)
        history.append(mebibytes(2))


def job_leak_as_each_epoch_begins():
    learner, batches, history = Learner(), loader(3), []
    for epoch in range(6):  # noqa: B007
        history.append(mebibytes(2))
        learner.train(batches)


def job_leak_that_ends():
    learner, batches, history = Learner(), loader(3), []
    for epoch in range(9):
        learner.train(batches)
        history.append(mebibytes(2))
        if epoch >= 5:
            history.clear()


def job_leak_shown_by_the_last_epoch():
    train(4, lambda epoch: SURVIVORS.append(mebibytes(2)))


def job_long_first_epoch_with_a_list_cleared_each_epoch():
    windows._PATIENCE_SECONDS = 0
    learner, batches, outputs = Learner(), loader(200), []
    for epoch in range(3):
        outputs.clear()
        for index, batch in enumerate(batches):
            learner.step(batch)
            outputs.append(mebibytes(0.125))
            if (epoch, index) == (0, 5):
                mebibytes(100)


def job_tiny_epochs():
    learner, batches, history = Learner(), loader(1), []
    for _ in range(400):
        learner.train(batches)
        history.append(mebibytes(0.25))


def job_leak_without_epochs():
    learner, history = Learner(), []
    for _ in range(250):
        learner.step()
        history.append(mebibytes(0.125))


def job_warm_up_without_epochs():
    learner, first_batches = Learner(), []
    for step in range(250):
        learner.step()
        if step < 30:
            first_batches.append(mebibytes(0.5))


def predict(with_gradients):
    model, predictions = torch.nn.Linear(4, 8192), []
    with torch.set_grad_enabled(with_gradients):
        for (batch,) in loader(200):
            predictions.append(model(batch).exp().sum() if with_gradients else model(batch))


def job_predictions_gathered():
    predict(with_gradients=False)


def job_predictions_gathered_with_their_graphs():
    predict(with_gradients=True)


class Rows(Dataset):
    def __len__(self):
        return 16_000

    def __getitem__(self, index):
        return (torch.ones(4),)


class Looked(Rows):
    def __getitem__(self, index):
        return (torch.tensor(TABLE[index])[:4],)


class Caching(Rows):
    def __init__(self):
        self.decoded = {}

    def __getitem__(self, index):
        self.decoded[index] = np.ones(8192, dtype=np.uint8)
        return super().__getitem__(index)


class Lazy(Rows):
    atlas = None

    def __getitem__(self, index):
        if self.atlas is None:
            self.atlas = np.ones(80 * MIB, dtype=np.uint8)
        return super().__getitem__(index)


def train_with_workers(dataset, epochs=7, workers=2, persistent=True):
    sampler = RandomSampler(dataset, num_samples=640)
    options = {"num_workers": workers, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # There may be more workers than cores.
        train(epochs, batches=DataLoader(dataset, batch_size=64, sampler=sampler, **options))


def job_healthy_workers():
    train_with_workers(Rows())


def job_workers_copy_pages():
    global TABLE
    TABLE = {index: row.tolist() for index, row in enumerate(np.random.rand(16_000, 128))}
    train_with_workers(Looked())


def job_workers_fill_a_cache():
    train_with_workers(Caching())


def job_workers_each_load_the_data():
    train_with_workers(Lazy(), epochs=3, workers=3)


def job_passing_workers_each_load_the_data():
    train_with_workers(Lazy(), epochs=3, workers=3, persistent=False)


def malloc(count):
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
    return ctypes.memset(function(count), 1, count)


def job_native_leak():
    train(9, lambda epoch: [malloc(16_384) for _ in range(1024)])


def job_fragmentation():
    shrink = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
        ("realloc", ctypes.CDLL(None))
    )

    def leave_holes(epoch):
        # The start of each block lives on, and no hole is large enough for the next epoch's blocks.
        for block in [malloc(40_000 + 8192 * epoch) for _ in range(200)]:
            shrink(block, 16)

    train(7, leave_holes)


def job_array_touched_gradually():
    store = np.empty((7, 8 * MIB), dtype=np.uint8)
    train(7, lambda epoch: store[epoch].fill(1))


def job_fault_in_reporting():
    def break_the_ledger(epoch):
        if epoch == 2:
            ledger.close_epoch = None

    train(6, break_the_ledger)
    return "finished"


def job_compiled():
    """Returns how many graphs were compiled, in which functions, and what was warned of."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    learner = Learner()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        learner.model = torch.compile(learner.model, backend=backend, fullgraph=True)
        learner.update = torch.compile(learner.update, backend=backend)
        learner.train = torch.compile(learner.train, backend=backend)
        batches = loader(6)
        counts = []
        for _ in range(4):
            learner.train(batches)
            counts.append(len(graphs))
    compiled = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    return {
        "graphs": counts,
        "ours": [file for file in compiled if "/caulk/_" in file],
        "warned": [str(each.message) for each in warned if "hook" in str(each.message)],
    }
