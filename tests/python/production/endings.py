"""Jobs that SIGTERM reaches, each in a forked child. It prints each one's pid and exit code."""

import ctypes
import faulthandler
import json
import os
import resource
import signal
import subprocess
import threading

import torch

import caulk

CLONE_VM, CLONE_VFORK = 0x100, 0x4000
kept = []


def train(epochs=5):
    for _ in range(epochs):
        kept.append(torch.ones(2**18))
        caulk.epoch()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def job_plain():
    train()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    terminate()


def job_killed():
    train()
    os.kill(os.getpid(), signal.SIGKILL)


def job_in_its_first_epoch():
    next(iter(torch.utils.data.DataLoader(range(4))))
    terminate()


def job_twice_while_it_keeps_the_gil_and_every_descriptor():
    train()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    subprocess.Popen("sleep 0.2; kill $PPID; kill $PPID", shell=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    ctypes.PyDLL(None).sleep(600)


def job_with_a_disk_that_refuses():
    train()
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    terminate()


def job_after_a_trainer_put_the_default_back():
    train()
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
    terminate()


def job_whose_handler_sends_it_again():
    def save_and_die(*_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        terminate()
        os._exit(1)

    signal.signal(signal.SIGTERM, save_and_die)
    train()
    terminate()


def job_whose_watchdog_has_a_second_way_out():
    train()
    threading.Thread(target=lambda: (terminate(), os._exit(0))).start()
    threading.Event().wait()


def job_after_a_child_in_its_memory_was_terminated():
    train()
    libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(2**16)
    flags = CLONE_VM | CLONE_VFORK | signal.SIGCHLD
    child = libc.clone(getattr(libc, "raise"), ctypes.byref(stack, len(stack)), flags, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    terminate()


def job_with_a_later_handler_that_passes_it_on():
    train()
    faulthandler.register(signal.SIGTERM, open(os.devnull, "w"), chain=True)  # noqa: SIM115
    terminate()


def job_in_a_wait_that_only_death_ends():
    """The parent of a vfork waits as a reader of a hung mount does."""
    train()
    libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(2**16)
    subprocess.Popen(
        "until grep -q 'State:.D' /proc/$PPID/status; do sleep 0.1; done; kill $PPID", shell=True
    )
    os.closerange(0, 4096)  # The child outlives us, and must not keep anyone's pipe open.
    libc.clone(libc.sleep, ctypes.byref(stack, len(stack)), CLONE_VFORK, 600)


def job_with_a_handler():
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    train()
    terminate()
    assert heard


def job_with_a_later_handler():
    heard = []
    train()
    assert signal.signal(signal.SIGTERM, lambda *_: heard.append(True)) is signal.SIG_DFL
    train()
    terminate()
    assert heard


def job_with_a_library_that_replaces_only_the_default():
    libc, heard = ctypes.CDLL(None), []
    libc.signal.restype = ctypes.c_void_p
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(heard.append)
    train()
    assert libc.signal(signal.SIGTERM, handler) is None
    getattr(libc, "raise")(signal.SIGTERM)
    assert heard
    libc.signal(signal.SIGTERM, None)
    terminate()


def job_that_ignores_it():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    train()
    terminate()


def job_that_waits_for_it():
    train()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    terminate()
    assert signal.sigwait({signal.SIGTERM})


def job_whose_child_is_terminated():
    train()
    if not (child := os.fork()):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        terminate()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


def run(job):
    child = torch.multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join()
    return child.pid, child.exitcode


print(json.dumps({name[4:]: run(job) for name, job in list(globals().items()) if name.startswith("job_")}))
