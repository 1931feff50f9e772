"""Checks that an installed wheel has its kernels, and that the portable one loads. It needs no torch."""

import ctypes
import runpy
from importlib.util import find_spec
from pathlib import Path

folder = Path(find_spec("graftlm").origin).parent / "kernel"
build = runpy.run_path(str(folder / "build.py"))
libraries = {variant: folder / build["file_name"](variant) for variant in build["variants"]()}
if missing := [variant for variant, path in libraries.items() if not path.is_file()]:
    raise SystemExit(f"The wheel lacks the kernels {missing}.")
assert ctypes.CDLL(str(libraries["portable"])).graftlm_blocks
print(f"The wheel has the kernels {', '.join(libraries)}.")
