"""Builds libcaulk.so with cargo, and adds it and the start-up file to the wheel."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=root, check=True)
        built = root / os.environ.get("CARGO_TARGET_DIR", "target") / "release/libcaulk.so"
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
