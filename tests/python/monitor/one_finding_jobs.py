"""Jobs whose leaks show in several memories, change their looks, pause, or come in pairs."""

import ctypes
import gc

import torch
from training import MIB, Learner, loader, mebibytes

import caulk
from caulk._native import settings

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p


class Picture:
    """Like an extension's object: a little in Python, and most in memory of its own."""

    def __init__(self, number):
        self.caption = f"{number} " * 100_000
        self.pixels = ctypes.memset(LIBC.malloc(2 * MIB), 1, 2 * MIB)


def job_tensors_and_graph_nodes():
    settings._settings()["search_seconds"] = 30  # Ample, so that a slow machine counts every node.
    weight, losses = torch.ones(256, requires_grad=True), []
    for _ in range(7):
        for _ in range(600):
            losses.append((weight * 2).exp().sum())
        caulk.epoch()


def job_objects_and_their_native_memory():
    learner, batches, pictures = Learner(), loader(4), []
    for epoch in range(9):
        for batch in batches:
            learner.step(batch)
            pictures.append(Picture(epoch))


def job_two_leaks():
    learner, batches, small, large = Learner(), loader(2), [], []
    for _ in range(7):
        for batch in batches:
            learner.step(batch)
            small.append(torch.ones(MIB, dtype=torch.uint8))
            large.append(torch.ones(3 * MIB, dtype=torch.uint8))


def job_two_leaks_in_windows():
    learner, small, large = Learner(), [], []
    for _ in range(300):
        learner.step()
        small.append(torch.ones(MIB // 16, dtype=torch.uint8))
        large.append(torch.ones(MIB // 4, dtype=torch.uint8))


def job_two_leaks_through_one_helper():
    learner, batches, small, large = Learner(), loader(2), [], []
    for _ in range(10):
        for batch in batches:
            learner.step(batch)
            small.append(mebibytes(1))
            large.append(mebibytes(2))


def job_tensors_beside_a_native_leak():
    learner, batches, history = Learner(), loader(2), []
    for _ in range(7):
        learner.train(batches)
        history.append(mebibytes(1))
        ctypes.memset(LIBC.malloc(16 * MIB), 1, 16 * MIB)


def job_holder_found_late():
    learner, batches, history = Learner(), loader(2), []
    budget = settings.search_seconds()
    for epoch in range(9):
        settings._settings()["search_seconds"] = budget if epoch in (0, 5, 6) else 1e-9
        learner.train(batches)
        history.append(mebibytes(2))


def job_garbage_found_late():
    learner, batches = Learner(), loader(2)
    budget = settings.search_seconds()
    gc.set_threshold(10**9)
    for epoch in range(7):
        settings._settings()["search_seconds"] = 1e-9 if 0 < epoch < 5 else budget
        learner.train(batches)
        cycle = [mebibytes(2)]
        cycle.append(cycle)


def job_pause():
    learner, batches, history = Learner(), loader(2), []
    for count in [1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1]:
        learner.train(batches)
        history.append(mebibytes(2 * count))


def job_stop():
    learner, batches, history = Learner(), loader(2), []
    for count in [1, 1, 1, 1, 1, 0, 0, 0, 0, 0]:
        learner.train(batches)
        history.append(mebibytes(2 * count))
