"""Runs many small jobs for the price of one `import torch`, each in a forked child with its own report.

As a script, it runs every function named `job_*` in the file that it is given.
"""

import json
import multiprocessing
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    records: list
    stderr: str
    result: object
    directory: Path

    def of_kind(self, kind):
        return [record for record in self.records if record["kind"] == kind]

    @property
    def spans(self):
        return self.of_kind("epoch")

    def findings(self, verdict, span=-1):
        return [finding for finding in self.spans[span]["findings"] if finding["verdict"] == verdict]


def run_scenarios(run_job, name, **options):
    """The outcome of each job in a file, by the job's name. A bare file name is one beside this file."""
    here = Path(__file__)
    job = run_job(here, here.parent / name, **options)
    records = job.records()
    outcomes = {}
    for job_name, pid in job.result().items():
        result = job.directory / f"{job_name}.result"
        outcomes[job_name] = Outcome(
            records=[record for record in records if record["pid"] == pid],
            stderr=(job.directory / f"{job_name}.stderr").read_text(),
            result=json.loads(result.read_text()) if result.exists() else "the job failed",
            directory=job.directory,
        )
    strangers = {record["pid"] for record in records} - set(job.result().values())
    assert not strangers, "the launcher or a loader's worker wrote a report"
    return outcomes


def run_in_child(name, job):
    os.dup2(os.open(f"{name}.stderr", os.O_WRONLY | os.O_CREAT), 2)
    # A new thread's stack is not inside the loop over jobs, so each looks like a program of its own.
    thread = threading.Thread(target=lambda: Path(f"{name}.result").write_text(json.dumps(job())))
    thread.start()
    thread.join()


def main():
    sys.path[:0] = [str(Path(sys.argv[1]).parent), str(Path(__file__).parent)]
    module = __import__(Path(sys.argv[1]).stem)
    __import__("torch._dynamo")  # The first optimizer would import it in each child.
    pids = {}
    for name, job in vars(module).items():
        if name.startswith("job_") and (len(sys.argv) < 3 or name[4:] in sys.argv[2:]):
            child = multiprocessing.get_context("fork").Process(target=run_in_child, args=(name[4:], job))
            child.start()
            child.join()
            pids[name[4:]] = child.pid
    print(json.dumps(pids))


if __name__ == "__main__":
    main()
