"""CAULK=1 reaches the processes that launchers start."""

import socket

import pytest

TRAINING = """\
import os, torch

def train(*_):
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8)
    for _ in range(4):
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
    os.write(1, b"%d\\n" % os.getpid())

if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    return tmp_path


def assert_only_the_two_workers_report(job):
    workers = set(map(int, job.stdout.split()))
    assert len(workers) == 2
    assert {(record["pid"], record["mode"]) for record in job.records("epoch")} == {
        (pid, "pool") for pid in workers
    }
    assert len(list(job.directory.rglob("*.jsonl"))) == 2
    assert len({record["run"] for record in job.records()}) == 1
    assert {record["rank"] for record in job.records()} == {0, 1}
    assert job.stderr.count("caulk: epoch 2 ") == 1


def test_each_torchrun_rank_pools_and_writes_its_own_report(run_command, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = run_command(
        "python", "-m", "torch.distributed.run", *options, "train.py", gpu=True, directory=folder
    )
    assert_only_the_two_workers_report(job)


@pytest.mark.any_torch
@pytest.mark.slow
def test_each_spawned_process_pools_and_writes_its_own_report(run_command, folder):
    assert_only_the_two_workers_report(run_command("python", "train.py", gpu=True, directory=folder))
