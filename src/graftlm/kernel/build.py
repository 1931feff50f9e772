"""Compiles the kernel. Installing runs this file on its own, so it imports nothing from graftlm."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent


class Variant(NamedTuple):
    machines: tuple[str, ...]
    flags: tuple[str, ...]
    needs: tuple[str, ...]  # What the processor must have, in the words of torch.cpu.get_capabilities.
    lanes: int  # An LM's widths must be multiples of this.


_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vnni")
_WIDE = ("avx512_f", "avx512_bw", "avx512_vnni")
VARIANTS = {  # The fastest come first.
    "avx512-bf16": Variant(_X86, (*_AVX512, "-mavx512bf16"), (*_WIDE, "avx512_bf16"), 16),
    "avx512": Variant(_X86, _AVX512, _WIDE, 16),
    "avx2": Variant(_X86, _AVX2, ("avx2", "fma3"), 8),
    "neon": Variant(_ARM, ("-march=armv8.2-a+dotprod",), ("dot",), 4),
    "portable": Variant((), (), (), 8),
}


def variants() -> list[str]:
    """Returns the variants that can be built for this sort of processor."""
    machine = platform.machine().lower()
    return [name for name, variant in VARIANTS.items() if machine in variant.machines or not variant.machines]


def file_name(variant: str) -> str:
    """The name changes with the source, so that an old library is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).hexdigest()
    system = platform.system().lower()
    suffix = "dll" if system == "windows" else "so"
    return f"kernel-{system}-{platform.machine().lower()}-{variant}-{digest[:12]}.{suffix}"


def flags_to_try(variant: str, system: str) -> list[list[str]]:
    """Returns the compiler's flags for a library, and then those to try if it refuses them."""
    common = ["-O3", "-ffp-contract=fast", *VARIANTS[variant].flags]
    if system == "Windows":  # MinGW's GCC does not align the stack for AVX, so its moves must not assume that.
        return [[*common, "-pthread", "-static", "-Wa,-muse-unaligned-vector-move"]]
    threads = ["-fopenmp", "-pthread"] if system == "Linux" else ["-pthread"]
    return [[*common, "-fPIC", flag] for flag in threads]


def build(variant: str, folder: Path) -> Path:
    """Raises OSError, with the reason, if there is no compiler or it fails."""
    named = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    named = named or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(named[0]):
        raise OSError("no C compiler was found")
    # Without the developer tools, macOS's cc is a stub that opens a dialog.
    if platform.system() == "Darwin" and subprocess.run(["xcode-select", "-p"], capture_output=True).returncode:
        raise OSError("no C compiler was found")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / file_name(variant)
        for flags in flags_to_try(variant, platform.system()):
            command = [*named, *flags, "-shared", str(SOURCES / "kernel.c"), "-o", str(built), "-lm"]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if run.returncode == 0:
                return built.replace(folder / built.name)
    raise OSError(f"{named[0]} failed: {next((line for line in run.stderr.splitlines() if 'error' in line), '')}")
