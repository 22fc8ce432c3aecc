"""The library's own memory."""

import platform

import pytest
from attribution.marks import JOBS

pytestmark = pytest.mark.any_torch

GLIBC = tuple(int(part) for part in platform.libc_ver()[1].split(".")[:2])


@pytest.fixture(scope="module")
def measured(run_job):
    if GLIBC < (2, 33):
        pytest.skip("this glibc has no mallinfo2")
    return run_job(JOBS / "scale.py", caulk=None).result()


def test_a_live_block_costs_under_200_bytes(measured):
    assert 0 < measured["per_block"] < 200


def test_memory_is_flat_over_ten_thousand_epochs_of_new_code(measured):
    assert measured["growth"] < 100_000
