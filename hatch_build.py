"""Builds libcaulk.so with cargo, and adds it and the start-up file to the wheel."""

import json
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def build_library(root: Path) -> Path:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SystemExit(f"caulk runs on Linux x86-64 only, not on {platform.system()} {platform.machine()}")
    if shutil.which("cargo") is None:
        raise SystemExit("building caulk needs Rust, and cargo is not on the PATH; see https://rustup.rs")
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    # Cargo is asked where the file is, because its configuration can move the target folder.
    files = (Path(name) for line in output.splitlines() for name in json.loads(line).get("filenames", ()))
    return next(file for file in files if file.name == "libcaulk.so")


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        built = build_library(root)
        start_up = {str(root / "python/caulk.pth"): "caulk.pth"}
        if version == "editable":
            library = root / "python/caulk/libcaulk.so"
            library.unlink(missing_ok=True)  # Writing over a loaded library would crash its users.
            shutil.copy(built, library)
            build_data["force_include_editable"].update(start_up)
        else:
            build_data["force_include"].update({**start_up, str(built): "caulk/libcaulk.so"})
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_x86_64"
