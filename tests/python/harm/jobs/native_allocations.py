"""While native allocations are hooked and unhooked, threads, forks, loading and failures work as before."""

# harm: alone any_torch
import ctypes
import errno
import os
import signal
import subprocess
import tempfile
import threading

import torch

from caulk._native import sampling

SOURCE = r"""
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>
#include <pthread.h>

static volatile size_t too_much = size_t(1) << 60;
static void* volatile last;

static void in_handler() { void* volatile block = malloc(70000); free(block); }
struct AtThreadExit { ~AtThreadExit() { in_handler(); } };
static void* foreign(void*) { thread_local AtThreadExit end; return nullptr; }

extern "C" int work(int may_throw) {
    errno = EDOM;
    char* volatile block = (char*)calloc(1000, 70);
    if (errno != EDOM || block[69999]) return 1;
    block[0] = 7;
    block = (char*)realloc(block, 90000);
    if (block[0] != 7) return 2;
    free(block);
    void* aligned;
    if (posix_memalign(&aligned, 4096, 70000) || (size_t)aligned % 4096) return 3;
    free(aligned);
    if (posix_memalign(&aligned, 3, 8) != EINVAL) return 4;
    if (may_throw) try { last = new char[too_much]; return 5; } catch (std::bad_alloc&) {}
    pthread_t thread;
    if (pthread_create(&thread, nullptr, foreign, nullptr) || pthread_join(thread, nullptr)) return 6;
    void* volatile refused = malloc(too_much);
    return refused ? 7 : errno;
}

extern "C" void set_handlers() { pthread_atfork(in_handler, in_handler, in_handler); atexit(in_handler); }
"""


def keep_working():
    while True:
        outcomes.add(library.work(True))


def keep_loading():
    while True:
        loaded = ctypes.CDLL(f"{folder.name}/passing.so")
        outcomes.add(loaded.work(True))
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(loaded._handle))


folder, outcomes = tempfile.TemporaryDirectory(), set()
command = f"g++ -O1 -shared -fPIC -fno-gnu-unique -xc++ - -o {folder.name}/staying.so".split()
subprocess.run(command, input=SOURCE, text=True, check=True)
subprocess.run(["cp", f"{folder.name}/staying.so", f"{folder.name}/passing.so"], check=True)
library = ctypes.CDLL(f"{folder.name}/staying.so")
library.set_handlers()
threading.excepthook = lambda _: None  # The folder goes at exit, while they are still at work.
for target in (keep_working, keep_working, keep_loading):
    threading.Thread(target=target, daemon=True).start()
for turn in range(12):
    sampling.read()
    assert torch.ones(100_000).sum() == 100_000
    if (child := os.fork()) == 0:
        signal.alarm(60)
        # Some builds of libgcc unwind under a lock that a child can inherit held, even without caulk.
        os._exit(library.work(False))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == errno.ENOMEM
    if turn % 2 == 0:
        sampling.stop()
assert outcomes == {errno.ENOMEM}
