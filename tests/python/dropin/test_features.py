"""Runs the checks in `on_gpu/` against real torch on the simulated GPU, one process for each way in.

In watch mode PyTorch's own allocator answers, which shows that the checks describe PyTorch's behaviour.
"""

import ast
import functools
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

CHECKS = Path(__file__).with_name("on_gpu")
# The value of CAULK for each way in. "pluggable" is the two-function call and nothing else.
WAYS = {"pool": "1", "watch": "watch", "pluggable": None}
DEVICES = {"SIMGPU_DEVICES": 2, "SIMGPU_MEMORY": "2G", "SIMGPU_CUDNN_WORKSPACE": 32 << 20}


def cases():
    for file in sorted(CHECKS.glob("check_*.py")):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                marks = [mark for mark in node.decorator_list if "mark.only" in ast.unparse(mark)]
                ways = [way.value for mark in marks for way in mark.args] or WAYS
                yield from (pytest.param(way, node.name, id=f"{way}-{node.name[5:]}") for way in ways)


@pytest.fixture(scope="module")
def outcomes(run_command):
    @functools.cache
    def run(way):
        job = run_command(
            *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--junitxml=results.xml"),
            *sorted(CHECKS.glob("check_*.py")),
            gpu=True,
            caulk=WAYS[way],
            env=DEVICES | {"WAY_IN": way},
            check=False,
        )
        assert job.returncode in (0, 1), job.stdout + job.stderr
        results = ElementTree.parse(job.directory / "results.xml")
        return {case.get("name"): case for case in results.iter("testcase")}

    return run


@pytest.mark.parametrize(("way", "name"), sorted(cases(), key=lambda case: case.values[0]))
def test_feature(outcomes, way, name):
    for remark in outcomes(way)[name]:
        if remark.tag == "skipped":
            pytest.skip(remark.get("message"))
        pytest.fail(remark.text, pytrace=False)
