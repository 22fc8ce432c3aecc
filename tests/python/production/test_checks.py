"""The `caulk` marker and `caulk.check`, in a user's own pytest session."""

import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.any_torch

SUITE = Path(__file__).with_name("users_tests.py")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-p", "no:cacheprovider"]
NAMES = re.findall(r"def test_((?:passes|fails)_\w+)", SUITE.read_text())
WORDS = {
    "a_global_that_gains_at_each_run": ["LEAK  ", "/run", "kept[*]", "kept.append(torch.ones(8,"],
    "a_fixture_that_gains_at_each_run": [
        "/run",
        "by    learner.history[*]",
        "learner.history.append(learner.predict())",
    ],
    "a_running_total_that_dies_with_the_test": ["graph nodes +", "/step", "total.grad_fn", ".item()"],
    "predictions_that_keep_their_graphs": ["/call", "outputs[*].grad_fn", ".detach()"],
    "a_block_that_gains_at_each_step": ["+1.00 MiB/step", "learner.history[*]", "test_suite.py:"],
    "a_block_that_gains_once_in_several_steps": [
        "LEAK  ",
        "learner.history[*]",
        "learner.history.append(mebibytes(2))",
    ],
    "a_tensor_that_grows_at_each_epoch": ["GROWING  ", "+1.00 KiB/epoch", "cache = torch.cat"],
    "a_single_block_that_adds_to_a_list": ["1.00 MiB", "learner.history[*]", "did not repeat 5 times"],
    "a_leak_amid_garbage": ["+1.00 MiB/run", "kept[*]"],
    "a_peak_amid_garbage": ["OVER THE LIMIT  ", "8.00 MiB at the peak"],
    "a_leak_in_a_unittest": ["+1.00 MiB/run", "kept[*]"],
    "its_own_assertion_in_a_unittest": ["AssertionError: run 1"],
    "a_brief_peak": ["OVER THE LIMIT  ", "at the peak, of 4.00 MiB", "16.0 MiB  test_suite.py:"],
    "its_own_assertion": ["assert kept == []"],
    "a_positional_argument": ["only keywords", "caulk('2GiB')"],
    "a_misspelt_option": ["limit=None", "limt=..."],
    "a_bad_size": ["limit='2 gigs' is not a size"],
    "a_nested_check": ["cannot be nested"],
}


def run_suite(run_command, folder, *options, **settings):
    """The job, and each test's failure or None."""
    shutil.copy(SUITE, folder / "test_suite.py")
    job = run_command(*PYTEST, "--junitxml=results.xml", *options, directory=folder, check=False, **settings)
    assert job.returncode == 1, job.stdout + job.stderr
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return job, {
        case.get("name").removeprefix("test_"): "".join(each.text or "skipped" for each in case) or None
        for case in cases
    }


def assert_as_named(name, failure):
    if name.startswith("passes_"):
        assert failure is None
    else:
        assert [words for words in WORDS[name.removeprefix("fails_on_")] if words not in failure] == [], (
            failure
        )


@pytest.fixture(scope="module")
def plain(run_command, tmp_path_factory):
    return run_suite(run_command, tmp_path_factory.mktemp("checks"), caulk=None)


@pytest.mark.parametrize("name", NAMES)
def test_a_check(plain, name):
    assert_as_named(name, plain[1][name])


def test_checks_write_no_report_and_print_no_epochs(plain):
    job, _ = plain
    assert job.records() == []
    assert "caulk: " not in job.stdout + job.stderr


def test_checks_work_on_the_pool_and_the_jobs_reports_go_on_after_them(run_command, tmp_path):
    chosen = "at_each_step or running_total or brief_peak or optimizer_state or five_runs or as_they_were"
    # pytest asks for this by itself, for the plugin of any installed wheel.
    (tmp_path / "conftest.py").write_text('import pytest; pytest.register_assert_rewrite("caulk")')
    options = ["-k", chosen, "-W", "error::pytest.PytestAssertRewriteWarning"]
    job, failures = run_suite(run_command, tmp_path, *options, gpu=True)
    assert len(failures) == 6
    for name, failure in failures.items():
        assert_as_named(name, failure)
    assert "GPU +1.00 MiB/step" in failures["fails_on_a_block_that_gains_at_each_step"]
    epochs = [each for each in job.records("epoch") if each["epoch_source"] == "explicit"]
    assert [(each["mode"], each["epoch"], each["findings"]) for each in epochs] == [
        ("pool", 0, []),
        ("pool", 1, []),
    ]


def test_an_unused_plugin_imports_next_to_nothing(run_command, tmp_path):
    (tmp_path / "test_plain.py").write_text("import sys\ndef test(): print(*sys.modules, file=sys.stderr)")

    def modules(*options):
        return set(run_command(*PYTEST, "-s", *options, directory=tmp_path, caulk=None).stderr.split())

    assert modules() - modules("-p", "no:caulk") == {"caulk", "caulk._testing", "caulk._testing.plugin"}
