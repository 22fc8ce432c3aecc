"""libcaulk.so as a plain C library."""

import re
import subprocess
from pathlib import Path

import caulk

HEADER = Path(__file__).parents[3] / "include/caulk.h"


def output_of(*command):
    return subprocess.run([*command, caulk.library_path()], check=True, capture_output=True, text=True).stdout


def test_it_links_neither_python_nor_torch_nor_cuda():
    needed = re.findall(r"\(NEEDED\).*\[(.*?)\.so", output_of("readelf", "--dynamic"))
    assert "libc" in needed
    assert not [name for name in needed if re.search("python|torch|c10|cuda", name)]


def test_its_public_exports_are_those_of_the_header():
    exports = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols").split()
    declared = re.findall(r"^\w+\*? (caulk_\w+)\(", HEADER.read_text(), re.MULTILINE)
    assert {name for name in exports if not name.startswith("caulk_private_")} == set(declared)


def test_a_c_program_allocates_counts_and_is_told_of_failures(run_command, tmp_path):
    source, program = Path(__file__).with_name("jobs") / "plain_job.c", tmp_path / "job"
    strict = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
    subprocess.run(
        ["gcc", *strict, f"-I{HEADER.parent}", source, caulk.library_path(), "-o", program], check=True
    )
    said = run_command(program, gpu=True, caulk=None).stderr
    assert "CUDA out of memory. Tried to allocate 1024.00 GiB" in said
    assert "got device -1" in said
    assert "no live block starts at that address" in said


def test_a_child_that_was_forked_while_the_time_zone_was_read_ends_an_epoch(run_job):
    """glibc reads it under a lock, which the child inherits held. Here the zone is a pipe, so that lasts."""
    script = """
        import ctypes, os, signal, sys, threading

        library, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
        os.mkfifo("zone")
        os.environ["TZ"] = os.path.abspath("zone")
        threading.Thread(target=libc.tzset).start()
        with open("zone", "wb"):
            if not (child := os.fork()):
                signal.alarm(20)
                library.caulk_epoch()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    assert "caulk: epoch 0" in run_job(script, caulk.library_path(), caulk=None).stderr
