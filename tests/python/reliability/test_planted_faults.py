"""Shows that the trials can fail, on a copy of the source into which faults have been written."""

import os
import re
import shutil
from typing import NamedTuple

import pytest
from reliability import trials

pytestmark = pytest.mark.any_torch

QUICK = {"faults": (1, 12, 2), "stress": (1, 2000), "stress-unaliased": (1, 2000), "schedules": (1, 3, 50)}
REUSED = "another stream may still be using|changed stream before a device-wide fence"
UNMAPPED = "unmapped under unfinished work"


class Plant(NamedTuple):
    """`wrong` replaces the expression between « and » in `place`. `caught` is what each trial must report."""

    file: str
    place: str
    wrong: str
    caught: dict[str, str]

    @property
    def right(self):
        return re.sub("[«»]", "", self.place)


PLANTS = {
    "a missing fence": Plant(
        "src/pool/pages.rs",
        "self.stream == stream || «self.freed_in <= passed»",
        "true",
        {"stress": REUSED, "schedules": REUSED},
    ),
    "a fence on one stream only": Plant(
        "src/driver/cuda/mod.rs",
        "«record(context.handle, event)»",
        "(api.event_record)(event, at.stream.0)",
        {"stress": f"{REUSED}|{UNMAPPED}"},
    ),
    "an early unmap": Plant(
        "src/pool/table.rs",
        "slot.blocks == 0 && «slot.freed_in <= passed»",
        "true",
        {"stress-unaliased": UNMAPPED},
    ),
    "a double hand-out": Plant(
        "src/pool/table.rs",
        "«page.is_available(stream, passed)»",
        "page.is_available(stream, passed) || page.is_busy",
        {"stress": "live blocks share physical bytes"},
    ),
    "a capture that starts during a wait": Plant(
        "src/allocator/devices.rs",
        "take_turn_to_wait(«device»);\n    lock(device).capture_began",
        "Device::new(63).unwrap()",
        {"schedules": "a graph capture was broken|CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
    ),
    "two epochs closed at once": Plant(
        "src/allocator/epochs.rs",
        "«accounts::take_turn_to_close()»",
        "Box::leak(Box::new(crate::process::sync::Mutex::new(()))).lock().unwrap()",
        {"schedules": "an epoch has another's figures"},
    ),
    "a page forgotten after a failed release": Plant(
        "src/pool/table.rs",
        "«driver.release(self.pages[page].handle)»?",
        "driver.release(self.pages[page].handle).or(Ok(()))",
        {"faults": "physical bytes on device|an empty device has no room"},
    ),
    "a reader's device guessed after a failed query": Plant(
        "src/allocator/devices.rs", "unwrap_or(«Device::UNKNOWN»)", "device", {"faults": UNMAPPED}
    ),
}


@pytest.fixture(scope="module")
def programs():
    """One build has every fault, and the variable PLANTED wakes one."""
    copy = trials.ROOT / "build/planted"
    shutil.rmtree(copy, ignore_errors=True)
    for folder in ("src", "cuda/shim", "tests/trials", "benches"):
        shutil.copytree(trials.ROOT / folder, copy / folder)
    for file in ("build.rs", "Cargo.lock"):
        shutil.copy(trials.ROOT / file, copy)
    # Under other names it can share the target folder, and so the dependencies, without overwriting anything.
    manifest = (trials.ROOT / "Cargo.toml").read_text()
    manifest = re.sub(r'(name = "|package\.)(caulk|trials|schedules)\b', r"\1planted-\2", manifest)
    (copy / "Cargo.toml").write_text(re.sub("crate-type = .*", 'name = "caulk"', manifest))
    for name, plant in PLANTS.items():
        is_awake = f'std::env::var("PLANTED").as_deref() == Ok("{name}")'
        choice = rf"(if {is_awake} {{ {plant.wrong} }} else {{ \1 }})"
        file = copy / plant.file
        file.write_text(file.read_text().replace(plant.right, re.sub("«(.*)»", choice, plant.place)))
    target = os.environ.get("CARGO_TARGET_DIR", trials.ROOT / "target")
    built = trials.build(copy, "--offline", f"--target-dir={target}")
    return {name.removeprefix("planted-"): path for name, path in built.items()}


@pytest.mark.parametrize("name", PLANTS)
def test_a_plant_still_fits_the_source(name):
    assert (trials.ROOT / PLANTS[name].file).read_text().count(PLANTS[name].right) == 1


@pytest.mark.soak
@pytest.mark.parametrize("trial", QUICK)
def test_the_copy_passes_while_its_faults_sleep(run_command, programs, trial):
    assert trials.run(run_command, programs, trial, *QUICK[trial]).result()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "trial"), [(name, trial) for name in PLANTS for trial in PLANTS[name].caught]
)
def test_a_quick_trial_catches_a_planted_fault(run_command, programs, name, trial):
    job = trials.run(run_command, programs, trial, *QUICK[trial], check=False, PLANTED=name)
    assert job.returncode != 0
    assert re.search(PLANTS[name].caught[trial], job.stderr), job.stderr[-2000:]
