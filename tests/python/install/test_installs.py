"""Each way of installing caulk works outside the checkout, and costs nothing until it is switched on."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder

ROOT = Path(__file__).resolve().parents[3]
EXAMPLE = ROOT / "examples/leaky_training.py"
# These tests are about packaging, so the library is built the quick way.
QUICK_BUILD = {
    "CARGO_TARGET_DIR": ROOT / "target/install-tests",
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
}


@pytest.fixture(scope="module")
def pip(run_command):
    def run(*words, python=sys.executable):
        return run_command(
            sys.executable, "-m", "pip", "--python", python, *words, caulk=None, env=QUICK_BUILD
        )

    return run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Snapshot"]):
        subprocess.run([*git, *words], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(pip, repository):
    (path,) = pip("wheel", "--no-deps", repository).directory.glob("*.whl")
    return path


def python_with_torch(folder):
    """A new environment that borrows this one's packages, but not its .pth files, and so not its caulk."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("platlib") + "\n")
    return folder / "bin/python"


@pytest.fixture(
    scope="module",
    params=["wheel", *(pytest.param(way, marks=pytest.mark.soak) for way in ("editable", "git", "sdist"))],
)
def python(request, pip, wheel, repository, tmp_path_factory):
    source = {"wheel": [wheel], "git": [f"git+file://{repository}"], "editable": ["--editable", repository]}
    if request.param == "sdist":
        source["sdist"] = list(
            SdistBuilder(str(repository)).build(directory=str(tmp_path_factory.mktemp("dist")))
        )
    interpreter = python_with_torch(tmp_path_factory.mktemp(request.param))
    pip("install", "--ignore-installed", *source[request.param], python=interpreter)
    return interpreter


def leaks(job):
    findings = [finding for finding in job.records("epoch")[-1]["findings"] if finding["verdict"] == "leak"]
    return {(leak["memory"], Path(site["file"]).name) for leak in findings for site in leak["sites"]}


def test_one_wheel_serves_every_python(wheel):
    assert wheel.name.endswith("-py3-none-linux_x86_64.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"caulk.pth", "caulk/libcaulk.so", "caulk/py.typed"} <= set(names)
    assert {
        f"caulk/_report/formats/page/vendor/{name}" for name in ("chart.umd.min.js", "LICENSE.txt")
    } <= set(names)
    assert [name for name in names if not name.startswith("caulk")] == []


def test_the_library_needs_no_python_torch_or_cuda(wheel, tmp_path):
    library = zipfile.ZipFile(wheel).extract("caulk/libcaulk.so", tmp_path)
    lines = subprocess.check_output(["readelf", "--dynamic", library], text=True).splitlines()
    needed = {line.split("[")[1].split(".")[0] for line in lines if "(NEEDED)" in line}
    assert "libc" in needed
    assert needed <= {
        "libc",
        "libm",
        "libdl",
        "libpthread",
        "librt",
        "libgcc_s",
        "libstdc++",
        "ld-linux-x86-64",
    }


def test_the_library_comes_from_the_installation(run_command, python):
    job = run_command(python, "-c", "import caulk; print(caulk.library_path())", caulk=None)
    library = Path(job.stdout.strip())
    assert library.is_file()
    assert not library.is_relative_to(ROOT)


@pytest.mark.parametrize("value", [None, "", "0"])
def test_nothing_is_imported_while_caulk_is_off(run_command, python, value):
    job = run_command(
        python, "-c", "import sys; print([m for m in sys.modules if 'caulk' in m])", caulk=value
    )
    assert (job.stdout, job.stderr) == ("[]\n", "")


def test_the_command_pools_and_finds_a_leak(run_command, python):
    job = run_command(python.with_name("caulk"), "run", EXAMPLE, gpu=True, caulk=None)
    assert {record["mode"] for record in job.records("epoch")} == {"pool"}
    assert ("cuda:0", EXAMPLE.name) in leaks(job)


def test_caulk_run_works_where_pth_files_are_not_read(run_command, pip, wheel, tmp_path):
    python, target = python_with_torch(tmp_path / "environment"), tmp_path / "target"
    pip("install", "--target", target, wheel, python=python)
    (tmp_path / "sitecustomize.py").write_text("print('customised', flush=True)")
    path = os.pathsep.join([str(target), str(tmp_path)])
    job = run_command(python, "-m", "caulk", "run", EXAMPLE, caulk=None, env={"PYTHONPATH": path})
    assert ("host", EXAMPLE.name) in leaks(job)
    assert job.stdout.count("customised") == 2  # Once in the command, and once in the job.
