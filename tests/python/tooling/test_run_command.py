"""`caulk run` becomes the program that it is given."""

import signal

import pytest

pytestmark = pytest.mark.any_torch

SHOW = "import json, os, sys; print(json.dumps([os.environ['CAULK'], *sys.argv[1:]]))"
ARGUMENTS = ["-m", "--help", "--", "two words", "--version"]


@pytest.fixture
def caulk_run(run_command, tmp_path):
    (tmp_path / "show.py").write_text(SHOW)

    def run(*words, caulk=None, **options):
        return run_command("caulk", "run", *words, caulk=caulk, directory=tmp_path, **options)

    return run


@pytest.mark.parametrize("program", [["show.py"], ["--", "show.py"], ["-m", "show"], ["python", "show.py"]])
def test_the_program_gets_its_arguments_untouched(caulk_run, program):
    assert caulk_run(*program, *ARGUMENTS).result() == ["1", *ARGUMENTS]


@pytest.mark.parametrize(("given", "used"), [("watch", "watch"), ("0", "1"), ("", "1"), ("Off", "1")])
def test_watch_mode_is_kept_and_off_is_overridden(caulk_run, given, used):
    assert caulk_run("show.py", caulk=given).result() == [used]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_the_program_decides_the_exit_status(caulk_run, ending, status):
    assert caulk_run("python", "-c", ending, check=False).returncode == status


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [([], 2, "name the script to run"), (["trian.py"], 127, "trian.py: no such script or command")],
)
def test_a_missing_program_is_named(caulk_run, words, status, message):
    job = caulk_run(*words, check=False)
    assert (job.returncode, job.stdout) == (status, "")
    assert message in job.stderr


def test_the_command_starts_without_importing_torch(run_command):
    job = run_command("python", "-X", "importtime", "-m", "caulk", "--help", caulk=None)
    assert "run" in job.stdout
    assert "torch" not in [line.rpartition("|")[2].strip() for line in job.stderr.splitlines()]
