"""Puts the native kernel in the wheel. If it cannot be compiled, the wheel goes without."""

import re
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def platform_tag(platform: str) -> str:
    """From macOS 11 on, installers take only tags whose minor version is 0."""
    platform = re.sub(r"^macosx-(1[1-9]|[2-9]\d)(\.\d+)*-", r"macosx-\1.0-", platform)
    return re.sub("[-.]", "_", platform)


class KernelHook(BuildHookInterface):
    """An editable install builds beside the sources; a wheel, in a folder of its own."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "src/capsjax/_kernels/_build.py")))
        self._scratch = tempfile.TemporaryDirectory()
        folder = script["SOURCES"] if version == "editable" else Path(self._scratch.name)
        for name, error in script["build"](folder).items():
            self.app.display_warning(f"capsjax's {name} kernel was not built: {error}")
        for library in Path(self._scratch.name).glob("*.so"):
            build_data["force_include"][str(library)] = f"capsjax/_kernels/native/{library.name}"
            # The libraries are loaded through ctypes, so they serve any version of Python.
            build_data.update(
                tag=f"py3-none-{platform_tag(sysconfig.get_platform())}", pure_python=False
            )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
