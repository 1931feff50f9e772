"""Compiles the kernel. Installing runs this file on its own, so it imports nothing from graftlm."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
VARIANTS = {"avx2": ["-mavx2", "-mfma"], "portable": []}


def variants() -> list[str]:
    """Returns the variants that can be built for this sort of processor."""
    return list(VARIANTS) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]


def file_name(variant: str) -> str:
    """The name changes with the source, so that an old library is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).hexdigest()
    return f"kernel-{platform.system().lower()}-{platform.machine().lower()}-{variant}-{digest[:12]}.so"


def build(variant: str, folder: Path) -> Path:
    """Raises OSError, with the reason, if there is no compiler or it fails."""
    named = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(named[0]):
        raise OSError("no C compiler was found")
    if platform.system() == "Windows":
        raise OSError("it cannot be built on Windows")
    # Without the developer tools, macOS's cc is a stub that opens a dialog.
    if platform.system() == "Darwin" and subprocess.run(["xcode-select", "-p"], capture_output=True).returncode:
        raise OSError("no C compiler was found")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / file_name(variant)
        flags = ["-O3", "-ffp-contract=fast", "-shared", "-fPIC", *VARIANTS[variant]]
        # On macOS, an OpenMP other than torch's own aborts the process.
        for threads in (["-fopenmp"], []) if platform.system() == "Linux" else ([],):
            command = [*named, *flags, *threads, str(SOURCES / "kernel.c"), "-o", str(built), "-lm"]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if run.returncode == 0:
                return built.replace(folder / built.name)
    raise OSError(f"{named[0]} failed: {next((line for line in run.stderr.splitlines() if 'error' in line), '')}")
