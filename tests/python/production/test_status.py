"""A job that prints only news and writes no file can still be asked, whatever it is doing."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import SIMULATOR, environment, torch_has_cuda

from caulk._cli import asking, main

pytestmark = pytest.mark.any_torch

MIB = 2**20
# conda's torch comes with gmpy2, which an optimizer imports through sympy, and which handles SIGFPE.
NO_GMP = {"SYMPY_GROUND_TYPES": "python", "MPMATH_NOGMPY": 1}
# It says which state it has reached, and stays in that until it reads a byte.
JOB = """\
import collections, ctypes, os, resource, torch, caulk

def wait(state, read=lambda: os.read(0, 1)):
    os.write(1, f"{state} {os.getpid()}\\n".encode())
    read()

def train(kept, device):
    model = torch.nn.Linear(1024, 1024, bias=False, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for _ in range(6):
        model(torch.ones(1, 1024, device=device)).sum().backward()
        optimizer.step()
        kept.append(torch.ones(2**19, device=device))
        caulk.epoch()
    return model, optimizer

wait("idle")
if not os.fork():
    replay = collections.deque(maxlen=100)
    trained = train(replay, "cpu")
    wait("child")
    os._exit(0)
os.wait()
os.write(2, b"only the healthy child so far\\n")
history = []
trained = train(history, "cuda" if torch.cuda.is_available() else "cpu")
wait("sleeping")
wait("holding", lambda: ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1))
os.closerange(3, 4096)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
files = [os.dup(0) for _ in range(61)]
wait("closed")
os.closerange(3, 64)
"""


class Job:
    def __init__(self, folder):
        (folder / "job.py").write_text(JOB)
        self.folder, self.memory = folder, "cuda:0" if torch_has_cuda() else "host"
        self.process = subprocess.Popen(
            [*([SIMULATOR] if torch_has_cuda() else []), sys.executable, "job.py"],
            cwd=folder,
            env=environment(True, "1", {"CAULK_DIR": " Off", "CAULK_PRINT": "NEWS ", **NO_GMP}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._state, self._pid = self.process.stdout.readline().split()

    def reach(self, state):
        """States come in the order of the tests."""
        while self._state != state:
            self.process.stdin.write(".")
            self.process.stdin.flush()
            self._state, self._pid = self.process.stdout.readline().split()
        return int(self._pid)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("status"))
    with job.process:
        yield job
        with suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)


@pytest.fixture
def status(capsys):
    def run(*words, status=0):
        actual, output = main(["status", *map(str, words)]), capsys.readouterr()
        assert actual == status, output
        return json.loads(output.out)["processes"] if "--json" in words else output.out + output.err

    return run


def test_a_job_that_has_not_begun_says_so(job, status):
    assert "It has taken no step" in status(f" {job.reach('idle')} ")


def test_a_launcher_stands_for_the_child_that_it_forked(job, status):
    child = job.reach("child")
    [answer] = status(job.process.pid, "--json")
    assert (answer["pid"], answer["at"]) == (child, "epoch 5")
    assert [each["verdict"] for each in answer["findings"]] == ["filling"]


def test_a_sleeping_job_tells_what_is_live_what_rises_and_what_it_found(job, status):
    said = status(job.reach("sleeping"))
    assert "12.0 MiB  job.py:13  kept.append(torch.ones(2**19, device=device))  (in 6 blocks)" in said
    assert "+6.00 MiB from epoch 2 to epoch 5\n   6.00 MiB  job.py:13" in said
    assert "held by    history[*]" in said


def test_it_tells_what_the_live_bytes_are_for(job, status):
    [answer] = status(job.reach("sleeping"), "--json")
    roles = answer["roles"][job.memory]
    assert [roles[each] for each in ("parameters", "gradients", "optimizer")] == [4 * MIB] * 3
    assert sum(roles.values()) == answer["usage"][job.memory]["live"]
    assert "4.00 MiB  optimizer state (" in status(job.reach("sleeping"))


def test_it_listens_on_nothing_and_has_no_handler_for_us(job):
    process = Path(f"/proc/{job.reach('sleeping')}")
    assert not [each for each in (process / "fd").iterdir() if "socket" in os.readlink(each)]
    facts = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    assert not int(facts["SigCgt"], 16) & ~(1 << signal.SIGINT - 1) & (1 << 31) - 1


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_user_gets_nothing_even_without_the_command(job, status):
    pid = job.reach("sleeping")
    address = asking._address(pid)
    with socket.socket(socket.AF_UNIX) as listener:
        os.seteuid(4321)
        try:
            assert "belongs to user 0, and answers only that user" in status(pid, status=1)
            listener.bind(address)
            listener.listen()
        finally:
            os.seteuid(0)
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_a_stopped_job_is_not_waited_for(job, status):
    os.kill(pid := job.reach("sleeping"), signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, pid, os.WSTOPPED)
        assert "is stopped" in status(pid, status=1)
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("state", ["holding", "closed"])
def test_it_answers_while_it_keeps_the_gil_or_has_no_descriptor_to_spare(job, status, state):
    [answer] = status(job.reach(state), "--json")
    assert {each["line"]: each["bytes"] for each in answer["usage"][job.memory]["live_sites"]}[13] == 12 * MIB
    assert [each["holder"] for each in answer["findings"]] == ["history[*]"]


def test_it_printed_its_leak_once_and_nothing_else_and_wrote_no_file(job, status):
    pid = job.reach("closed")
    _, said = job.process.communicate(".")
    assert job.process.returncode == 0
    assert said.startswith("only the healthy child so far\ncaulk: LEAK  ")
    assert re.findall(r"caulk: (\w+)", said) in (["LEAK"], ["LEAK", "WARNING"])  # Of its descriptors.
    assert said.count("LEAK") == 1
    assert os.listdir(job.folder) == ["job.py"]
    assert "does not exist" in status(pid, status=1)


def test_a_process_without_caulk_and_a_wrong_id_are_named(status, capsys):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert "does not have caulk on" in status(other.pid, status=1)
    for word in ("train.py", "0", "1e3", "9" * 30):
        with pytest.raises(SystemExit):
            status(word)
        assert "is not a process id" in capsys.readouterr().err
