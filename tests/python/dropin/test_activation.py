"""`CAULK=...` with no change to the script."""

import pytest

WHAT_IS_LOADED = """
    import json, sys
    modules = sorted(name for name in sys.modules if name.startswith("caulk"))
    import caulk
    caulk.epoch()
    assert caulk.library_path().endswith("libcaulk.so")
    print(json.dumps([modules, "libcaulk" in open("/proc/self/maps").read(), "torch" in sys.modules]))
"""


@pytest.mark.parametrize("value", [None, "", "0"])
def test_when_off_nothing_is_imported_at_start_up_and_epoch_does_nothing(run_job, value):
    job = run_job(WHAT_IS_LOADED, caulk=value)
    assert job.result() == [[], False, False]
    assert (job.stderr, job.records()) == ("", [])


@pytest.mark.any_torch
def test_when_off_epoch_does_not_wait_for_the_loader_with_the_gil(run_job):
    job = run_job(
        """
        import ctypes, os, subprocess, threading
        import caulk
        source = b'''
            extern "C" int usleep(int), PyGILState_Ensure(), PyGILState_Release(int);
            static int done = (usleep(300000), PyGILState_Release(PyGILState_Ensure()));
        '''
        subprocess.run(["g++", "-shared", "-fPIC", "-o", "slow.so", "-xc++", "-"], input=source, check=True)
        import torch
        caulk.epoch()
        loading = threading.Thread(target=ctypes.CDLL(None).dlopen, args=(b"./slow.so", os.RTLD_NOW))
        loading.start()
        while loading.is_alive():
            caulk.epoch()
        print(int("slow.so" in open("/proc/self/maps").read()))
        """,
        caulk=None,
        timeout=120,
    )
    assert job.result() == 1


def test_a_process_that_never_imports_torch_loads_only_the_hook(run_job):
    job = run_job(WHAT_IS_LOADED)
    assert job.result() == [["caulk", "caulk._startup"], False, False]
    assert (job.stderr, job.records()) == ("", [])


def test_without_a_gpu_host_memory_is_reported_even_after_a_bare_find_spec(run_job):
    job = run_job(
        """
        import importlib.util
        assert importlib.util.find_spec("torch")
        import torch.nn
        import caulk
        kept = torch.empty(1 << 20, dtype=torch.uint8)
        caulk.epoch()
        """,
        caulk=" ON ",
    )
    epoch = job.records("epoch")[0]
    assert epoch["mode"] == "host"
    assert epoch["usage"]["host"]["live"] >= 1 << 20


def test_a_bad_value_names_the_choices_and_the_job_runs(run_job):
    job = run_job("import torch, caulk; caulk.epoch()", caulk="wach")
    assert "CAULK='wach' is not understood" in job.stderr and "watch" in job.stderr
    assert job.records() == []
