"""Runs a job under valgrind, and picks out the misuses of memory in which the library has a part."""

import re

# Its default lock starves the main thread of a job whose other threads spin.
VALGRIND = (
    "valgrind",
    "--fair-sched=yes",
    "--error-limit=no",
    "--leak-check=no",
    "--num-callers=30",
    "--log-file=valgrind.%p",
)
# What a frame of the library looks like, with and without its symbols.
OURS = re.compile(r"libcaulk\.so|caulk::|caulk_")


def errors(job):
    """The interpreter, the dynamic linker and torch have reports of their own, which are left out."""
    logs = [re.sub(r"(?m)^==\d+== ?", "", log.read_text()) for log in job.directory.glob("valgrind.*")]
    assert any("ERROR SUMMARY" in log for log in logs)
    reports = [report for log in logs for report in log.split("\n\n") if "   at 0x" in report]
    return [report for report in reports if OURS.search(report)]
