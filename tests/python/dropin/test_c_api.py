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


def build(source, output, *flags):
    headers = "".join(f"#include <{name}.h>\n" for name in ("caulk", "fcntl", "pthread", "stdlib", "unistd"))
    command = ["gcc", *flags, f"-I{HEADER.parent}", "-xc", "-", "-xnone", caulk.library_path(), "-o", output]
    subprocess.run(command, input=headers + source, text=True, check=True)
    return output


def test_the_loader_searches_for_torch_once_for_each_call_site(run_command, tmp_path):
    """A search is slow, and a child that is forked as one ends crashes in its own next one."""
    sites = "caulk_free(caulk_malloc(512, 0, 0), 512, 0, 0);" * 200
    source = f"int main(int count, char** words) {{ for (int left = atoi(words[1]); left--;) {{ {sites} }} }}"
    program = build(source, tmp_path / "job")

    def searches(rounds):
        job = run_command("env", "LD_DEBUG=libs", program, rounds, gpu=True, caulk=None)
        return job.stderr.count("find library=libc10_cuda.so")

    assert searches(5) == searches(1) > 0


def test_a_child_that_was_forked_during_that_search_can_call(run_job, tmp_path):
    """A library's constructor holds the loader's lock, so that the search lasts."""
    source = '__attribute__((constructor)) void stall(void) { read(open("gate", O_RDONLY), &(char){0}, 1); }'
    script = """
        import ctypes, os, signal, sys, threading, time

        allocate, load = ctypes.CDLL(sys.argv[1]).caulk_malloc, ctypes.CDLL(None).dlopen
        os.mkfifo("gate")
        threading.Thread(target=load, args=(os.fsencode(sys.argv[2]), os.RTLD_NOW)).start()
        with open("gate", "wb"):
            threading.Thread(target=allocate, args=(0, 0, None)).start()
            time.sleep(0.5)
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(allocate(0, 0, None))
            print(os.waitpid(child, 0)[1])
    """
    slow = build(source, tmp_path / "slow.so", "-shared", "-fPIC")
    assert run_job(script, caulk.library_path(), slow, caulk=None).result() == 0


def test_the_pool_opens_after_the_first_thread_has_left(run_command, tmp_path):
    source = """
        void* work(void* first) {
            pthread_join((pthread_t)first, 0);
            usleep(100000);
            void* block = caulk_malloc(512, 0, 0);
            caulk_stats stats = {sizeof stats};
            exit(!block || caulk_get_stats(0, &stats) || stats.reserved_bytes <= 512);
        }
        int main(void) {
            pthread_create(&(pthread_t){0}, 0, work, (void*)pthread_self());
            pthread_exit(0);
        }
    """
    assert run_command(build(source, tmp_path / "job", "-pthread"), gpu=True, caulk=None).stderr == ""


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
