"""Adds the C libraries to the wheel. Where they cannot be built, the wheel is pure Python."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "native", "build.py")))["build_libraries"]
        self._scratch = TemporaryDirectory()
        try:
            if version == "editable":
                build()
                return
            libraries = build(Path(self._scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"nndriver is built without its C libraries: {error}")
            return
        for each in libraries:
            build_data["force_include"][str(each)] = f"nndriver/lib/{each.name}"
        # They do not link to Python, so one wheel serves all its versions.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
