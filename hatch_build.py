"""Builds the optional C kernel when the package is installed. Without a compiler, the package works without it."""

import runpy
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLACE = "graftlm/kernel"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root, "src", PLACE)
        builder = runpy.run_path(str(sources / "build.py"))
        self.scratch = tempfile.TemporaryDirectory()
        folder = sources if version == "editable" else Path(self.scratch.name)
        with ThreadPoolExecutor() as pool:
            builds = {variant: pool.submit(builder["build"], variant, folder) for variant in builder["variants"]()}
        built = []
        for variant, build in builds.items():
            try:
                built.append(build.result())
            except OSError as error:
                print(f"graftlm is installed without its {variant} kernel: {error}.", file=sys.stderr)
        if built and version != "editable":
            build_data["force_include"] |= {str(path): f"{PLACE}/{path.name}" for path in built}
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
