"""The kernel for other processors and systems, under emulators. It must agree with the one that the LM vouches for."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from graftlm.kernel import build, library

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it needs Linux on x86"),
]


def compiled(folder, compiler, flags):
    command = [compiler, *flags, "-I", build.SOURCES, Path(__file__).with_name("kernel_trial.c"), "-lm"]
    subprocess.run([*command, "-o", folder / "trial.exe"], check=True, capture_output=True)
    return folder / "trial.exe"


def logprobs(*command):
    """Returns a row for float32, float32 with halves, bfloat16, int8 and int4."""
    return np.loadtxt(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines())


def need(*programs):
    if missing := [name for name in programs if not (shutil.which(name) or Path(name).exists())]:
        pytest.skip(f"{missing[0]} is not installed")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """The kernel with the pool of threads that macOS and Windows get."""
    need("gcc")
    variant = "avx2" if "avx2" in library.usable_variants() else "portable"
    return compiled(tmp_path_factory.mktemp("own"), "gcc", build.flags_to_try(variant, "Darwin")[0])


def assert_agrees(found, own, bfloat16=1e-4):
    assert np.array_equal(found[0], found[1])
    # AVX2 rounds a product's inputs to 7 bits, and the others to 8.
    assert (np.abs(found - logprobs(own, "1")).max(1) < [1e-4, 1e-4, bfloat16, 0.25, 0.25]).all()


def test_the_pool_of_threads_changes_no_bit(own):
    alone = logprobs(own, "1")
    assert alone.std() > 0.5 and np.array_equal(alone[0], alone[2])
    assert 0 < np.abs(alone[0] - alone[3]).mean() < 0.04 and 0.04 < np.abs(alone[0] - alone[4]).mean() < 0.3
    assert all(np.array_equal(logprobs(own, threads), alone) for threads in ("2", "3", "7"))


def test_avx512_in_software(own, tmp_path):
    need("/usr/include/simde")
    if "avx2" not in library.usable_variants():
        pytest.skip("the emulation needs AVX2")
    flags = [*build.flags_to_try("avx2", "Darwin")[0], "-O0", "-DEMULATED_AVX512"]
    assert_agrees(logprobs(compiled(tmp_path, "gcc", flags), "2"), own, bfloat16=0.1)


def test_neon_under_qemu(own, tmp_path):
    need(compiler := "aarch64-linux-gnu-gcc", "qemu-aarch64")
    program = compiled(tmp_path, compiler, [*build.flags_to_try("neon", "Darwin")[0], "-static"])
    assert_agrees(logprobs("qemu-aarch64", "-cpu", "neoverse-n1", program, "2"), own)


def test_windows_under_wine(own, tmp_path, monkeypatch):
    need(compiler := "x86_64-w64-mingw32-gcc", "wine", "wineserver")
    if not os.environ.get("GRAFTLM_WINE"):
        pytest.skip("Wine is slow to start, so this runs only with GRAFTLM_WINE=1")
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml=")  # Or Wine would offer to download them.
    program = compiled(tmp_path, compiler, build.flags_to_try("avx2", "Windows")[0])
    try:
        assert_agrees(logprobs("wine", program, "2"), own)
    finally:
        subprocess.run(["wineserver", "--wait"], check=True)
