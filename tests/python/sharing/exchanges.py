"""Senders and receivers, each forked from one import of torch. Prints what went wrong in each exchange."""

import ctypes
import json
import multiprocessing
import os
import resource
import signal
import struct
import sys
import traceback
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import simgpu
import torch

import caulk

PIDFD_OPEN = 434
MIB = 1 << 20
SIZES = (0, 1, 1000, MIB, MIB + 1, 2 * MIB, 21 * MIB)
FORK = multiprocessing.get_context("fork")
QUEUE = FORK.Queue()


def pattern(size, seed):
    return (torch.arange(251) + seed).to(torch.uint8).repeat(size // 251 + 1)[:size]


def holds(tensor, seed):
    return torch.equal(tensor.cpu(), pattern(len(tensor), seed))


def descriptors():
    return set(map(int, os.listdir("/proc/self/fd")))


def exported():
    """The simulator's own file comes first."""
    links = {number: Path(f"/proc/self/fd/{number}") for number in descriptors()}
    return sorted(n for n, link in links.items() if link.exists() and "simgpu" in str(link.readlink()))[1:]


def churn():
    """Would overwrite any page that was wrongly taken for free."""
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream()):
        with torch.cuda.stream(stream):
            [pattern(size, 99).cuda() for size in (512, MIB, 7 * MIB, 24 * MIB)]
        torch.cuda.synchronize()
    torch.cuda.empty_cache()


def all_is_returned():
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0
    torch.cuda.empty_cache()
    return simgpu.physical_bytes() == 0 and not exported()


def meet(pipe):
    pipe.send(None)
    pipe.recv()


def forbid_pidfd_getfd():
    """As Docker's default profile does."""
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0) == 0


def writes(pipe, is_sender):
    if is_sender:
        churn()
        tensors = [pattern(size, 0).cuda() for size in SIZES]
        addresses = [each.data_ptr() for each in tensors]
        pipe.send([*tensors, tensors[-1][5 * MIB :]])
        meet(pipe)
        assert all(holds(each, 1) for each in tensors)
        [each.copy_(pattern(len(each), 2)) for each in tensors]
        churn()
        assert [each.data_ptr() for each in tensors] == addresses
        meet(pipe)
        del tensors
        churn()
        assert torch.cuda.memory_allocated() >= sum(SIZES)
        meet(pipe)
        meet(pipe)
        assert all_is_returned()
    else:
        *tensors, view = pipe.recv()
        assert view.data_ptr() == tensors[-1].data_ptr() + 5 * MIB
        assert [len(each) for each in tensors if holds(each, 0)] == list(SIZES)
        [each.copy_(pattern(len(each), 1)) for each in tensors]
        meet(pipe)
        meet(pipe)
        meet(pipe)
        assert all(holds(each, 2) for each in tensors), "the sender has dropped them"
        del tensors, view
        meet(pipe)


def module(pipe, is_sender):
    if is_sender:
        layers = (torch.nn.Linear(width, width) for width in [16] * 200 + [1024])
        model = torch.nn.Sequential(*layers).cuda().share_memory()
        model[1].weight = model[0].weight
        pipe.send(model)
        meet(pipe)
        assert all(each.cpu().eq(index).all() for index, each in enumerate(model.parameters()))
        assert len(exported()) <= 4
    else:
        model = pipe.recv()
        assert model[1].weight is model[0].weight
        for index, each in enumerate(model.parameters()):
            each.data.copy_(torch.full(each.shape, float(index)))
        meet(pipe)


def many_sends(pipe, is_sender):
    """The receiver always has the last one, so its caches are never empty."""
    levels = []
    for turn in range(int(sys.argv[1])):
        if is_sender:
            tensor = torch.empty((1 + turn % 5) * MIB // 8, dtype=torch.int32, device="cuda")
            tensor[-1:].copy_(torch.tensor([turn], dtype=torch.int32))
            pipe.send(tensor)
            pipe.recv()
        else:
            tensor = pipe.recv()
            assert tensor[-1:].cpu() == turn
            pipe.send(None)
        levels.append((len(descriptors()), simgpu.physical_bytes()))
    for figure in zip(*levels, strict=True):
        assert max(figure[100:]) <= max(figure[:100])
    del tensor
    meet(pipe)
    assert not is_sender or all_is_returned()


def stale_import(pipe, is_sender):
    """As when one message goes to several workers, a mapping outlives the count of its receivers."""
    if is_sender:
        numbers = []
        for seed in range(2):
            message = ForkingPickler.dumps(pattern(2 * MIB, seed).cuda())
            numbers.append(exported())  # Before it is sent, since a quick receiver has it closed.
            pipe.send_bytes(message)
            meet(pipe)
            torch.cuda.empty_cache()
        assert numbers[0] == numbers[1] != []
    else:
        message = pipe.recv_bytes()
        stale = ForkingPickler.loads(message)
        ForkingPickler.loads(message)
        meet(pipe)
        assert holds(pipe.recv(), 1)
        assert holds(stale, 0)
        meet(pipe)


def sender_dies(pipe, is_sender):
    if is_sender:
        pipe.send(pattern(5 * MIB, 0).cuda())
        pipe.recv()
        os.kill(os.getpid(), signal.SIGKILL)
    tensor = pipe.recv()
    pipe.send(None)
    with pytest.raises(EOFError):
        pipe.recv()
    churn()
    assert holds(tensor, 0)
    del tensor
    assert all_is_returned()
    assert "memfd:simgpu" not in Path("/proc/self/maps").read_text()


def receiver_dies(pipe, is_sender):
    if not is_sender:
        held = [pipe.recv(), pipe.recv()]
        pipe.send(os.getpid())
        pipe.recv()
        os.kill(os.getpid(), signal.SIGKILL)
    kept, unread = pattern(3 * MIB, 0).cuda(), ForkingPickler.dumps(pattern(MIB, 1).cuda())
    pipe.send(kept)
    pipe.send(pattern(20 * MIB, 2).cuda())
    receiver = ctypes.CDLL(None).syscall(PIDFD_OPEN, pipe.recv(), 0)  # conda's builds lack `os.pidfd_open`.
    churn()
    assert torch.cuda.memory_allocated() == 24 * MIB
    pipe.send(None)
    multiprocessing.connection.wait([receiver])
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 4 * MIB, "what nobody has received must stay"
    churn()
    held = ForkingPickler.loads(unread)
    assert holds(kept, 0)
    assert holds(held, 1)
    del kept, held
    assert all_is_returned()


def full_device(pipe, is_sender):
    if is_sender:
        torch.cuda.set_per_process_memory_fraction(64 * MIB / torch.cuda.mem_get_info()[1])
        pipe.send(torch.empty(40 * MIB, dtype=torch.uint8, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError, match=r"40.* MiB was sent to other processes"):
            torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
        meet(pipe)
        meet(pipe)
        torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
    else:
        tensor = pipe.recv()
        meet(pipe)
        del tensor
        meet(pipe)


def forbidden_sender(_, is_sender):
    if is_sender:
        forbid_pidfd_getfd()
        with pytest.raises(RuntimeError, match=r"container forbids pidfd_getfd.*SYS_PTRACE.*CAULK=watch"):
            ForkingPickler.dumps(pattern(MIB, 0).cuda())
        assert not exported()


def forbidden_queue(pipe, is_sender):
    """A queue pickles on a thread of its own, where an error would only lose the tensor."""
    if is_sender:
        forbid_pidfd_getfd()
        QUEUE.put(pattern(MIB, 0).cuda())
    else:
        with pytest.raises(
            RuntimeError,
            match="SYS_PTRACE" if torch.cuda.get_allocator_backend() == "pluggable" else "pidfd_getfd",
        ):
            QUEUE.get(timeout=100)
    meet(pipe)


def forbidden_receiver(pipe, is_sender):
    if is_sender:
        pipe.send(pattern(MIB, 0).cuda())
    else:
        forbid_pidfd_getfd()
        with pytest.raises(RuntimeError, match=r"container forbids pidfd_getfd.*SYS_PTRACE.*CAULK=watch"):
            pipe.recv()
    meet(pipe)


def failing_exports(pipe, is_sender):
    if is_sender:
        tensor = pattern(21 * MIB, 0).cuda()
        assert not exported(), "a job that has not shared has no descriptor"
        simgpu.fail("cuMemExportToShareableHandle", nth=3, error=999)
        with pytest.raises(RuntimeError, match="cuMemExportToShareableHandle failed"):
            pipe.send(tensor)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + 3, limits[1]))
        with pytest.raises(RuntimeError, match="ulimit -n"):
            pipe.send(tensor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert not exported()
        pipe.send(tensor)
    else:
        assert holds(pipe.recv(), 0)
    meet(pipe)


def closed_descriptors(pipe, is_sender):
    """The job closes two. One number goes to a file of its own, and one to another page."""
    if is_sender:
        tensors = [pattern(size * MIB, 0).cuda() for size in (6, 2)]
        pipe.send(tensors[0])
        meet(pipe)
        if (child := os.fork()) == 0:
            os._exit(len(exported()))
        assert os.waitpid(child, 0)[1] == 0, "a forked child would pin the pages"
        first, second, _ = exported()
        os.dup2(sys.stderr.fileno(), first)
        os.close(second)
        pipe.send(tensors[::-1])
        meet(pipe)
        os.dup2(sys.stderr.fileno(), last := exported()[-1])
        del tensors
        assert all_is_returned()
        assert {first, last} <= descriptors()
    else:
        for _ in range(2):
            received = pipe.recv()
            assert all(holds(each, 0) for each in (received if isinstance(received, list) else [received]))
            del received
            meet(pipe)


def kept_by_receiver(pipe, is_sender):
    kept = []
    for _ in range(7):
        if is_sender:
            pipe.send(torch.empty(2 * MIB, dtype=torch.uint8, device="cuda"))
            caulk.epoch()
        else:
            kept.append(pipe.recv())
    meet(pipe)


EXCHANGES = {
    "caulk to caulk": (writes, "caulk", "caulk"),
    "caulk to plain": (writes, "caulk", "plain"),
    "plain to caulk": (writes, "plain", "caulk"),
    "expandable to caulk": (writes, "expandable", "caulk"),
    "module": (module, "caulk", "plain"),
    "many sends": (many_sends, "caulk", "caulk"),
    "stale import": (stale_import, "caulk", "plain"),
    "sender dies": (sender_dies, "caulk", "caulk"),
    "receiver dies": (receiver_dies, "caulk", "caulk"),
    "full device": (full_device, "caulk", "plain"),
    "forbidden sender": (forbidden_sender, "caulk", "plain"),
    "forbidden queue": (forbidden_queue, "caulk", "caulk"),
    "forbidden queue to plain": (forbidden_queue, "caulk", "plain"),
    "forbidden receiver": (forbidden_receiver, "caulk", "caulk"),
    "failing exports": (failing_exports, "caulk", "plain"),
    "closed descriptors": (closed_descriptors, "caulk", "plain"),
    "kept by receiver": (kept_by_receiver, "caulk", "plain"),
}


def play(name, is_sender, pipes):
    function, *allocators = EXCHANGES[name]
    pipes[is_sender].close()
    signal.alarm(500)
    try:
        if allocators[not is_sender] == "caulk":
            assert caulk.install() == "pool"
        if allocators[not is_sender] == "expandable":
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")
        function(pipes[not is_sender], is_sender)
    except BaseException:
        Path(f"{name}.{is_sender}.failure").write_text(traceback.format_exc())


def exchange(name):
    pipes = FORK.Pipe()
    players = [FORK.Process(target=play, args=(name, is_sender, pipes)) for is_sender in (True, False)]
    for player in players:
        player.start()
    for pipe in pipes:
        pipe.close()
    for player in players:
        player.join()
    # torch leaves its counters behind in a process that ends without its destructors.
    for counters in Path("/dev/shm").glob(f"torch_{players[0].pid}_*"):
        with suppress(FileNotFoundError):
            counters.unlink()
    failures = [file.read_text() for file in Path().glob(f"{name}.*.failure")]
    killed = {"sender dies": [-9, 0], "receiver dies": [0, -9]}.get(name, [0, 0])
    statuses = [player.exitcode for player in players]
    return "\n".join(failures + [f"exit statuses {statuses}"] * (statuses != killed))


if __name__ == "__main__":
    print(json.dumps({name: exchange(name) for name in sys.argv[2:]}))
