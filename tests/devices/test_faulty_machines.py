"""Machines whose GPU cannot be used, or that lack a compiler. The errors are torch's, injected."""

import runpy
import warnings

import pytest
import torch
from stand_in import stand_in
from support import COLOURS, overfit, train
from torch._native import registry
from torch.overrides import TorchFunctionMode

import graftlm
from graftlm import GraftError
from graftlm.core import hardware
from graftlm.lm.causal import LanguageModel

NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable."
# Whether torch finds a GPU, the call that fails, its error, and the cure.
FAULTS = {
    "torch for the CPU": (False, "", AssertionError("Torch not compiled with CUDA enabled"), "install a CUDA build"),
    "old driver": (False, "", RuntimeError("The NVIDIA driver on your system is too old (found 12020)."), "Update"),
    "broken driver": (False, "", RuntimeError("CUDA unknown error"), "reinstall its driver"),
    "old card": (True, "ones", torch.AcceleratorError("CUDA error: no kernel image is available"), "CUDA 12.6"),
    "first product": (True, "matmul", RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"), "nvidia-smi"),
    "full card": (True, "", torch.AcceleratorError("CUDA error: out of memory"), "Close the programs"),
}


class Failing(TorchFunctionMode):
    def __init__(self, call, error):
        super().__init__()
        self.call, self.error = call, error

    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_gpu = "cuda" in str((kwargs or {}).get("device")) or any(getattr(arg, "is_cuda", False) for arg in args)
        if on_gpu and self.call in function.__name__:
            warnings.warn("torch's own long warning", stacklevel=1)
            raise self.error
        return function(*args, **kwargs or {})


@pytest.fixture
def nvidia_driver(tmp_path, monkeypatch):
    """A new process on a machine that has the driver's program."""
    for name in ("nvidia-smi", "nvidia-smi.exe"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    hardware._best_device.cache_clear()
    yield
    hardware._best_device.cache_clear()


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_says_once_why_it_takes_the_cpu_and_cuda_is_an_error(nvidia_driver, fault, monkeypatch, capsys, recwarn):
    is_found, call, error, cure = FAULTS[fault]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_found)
    with stand_in("cuda"), Failing(call, error):
        assert [hardware.choose_device().type for _ in range(2)] == ["cpu", "cpu"]
        (said,) = capsys.readouterr().err.splitlines()
        assert str(error).rstrip(".") in said and cure in said and not recwarn
        with pytest.raises(GraftError, match=f"'cuda' is not available.*{cure}"):
            hardware.choose_device("cuda")


def test_a_command_goes_on_with_the_cpu(nvidia_driver, colours, cli):
    with Failing(*FAULTS["torch for the CPU"][1:3]):
        status, printed, said = cli("generate", colours, "colour=red")
    assert (status, printed.strip(), said.count("The GPU cannot be used")) == (0, "apple", 1)


@pytest.mark.parametrize(("variable", "value"), [("PATH", ""), ("CUDA_VISIBLE_DEVICES", "-1")])
def test_no_card_or_a_hidden_one_is_no_fault(nvidia_driver, variable, value, monkeypatch, capsys):
    monkeypatch.setenv(variable, value)
    assert (hardware.choose_device().type, capsys.readouterr().err) == ("cpu", "")


def test_a_card_that_works_is_taken(nvidia_driver, capsys):
    with stand_in("cuda"):
        assert (hardware.choose_device().type, capsys.readouterr().err) == ("cuda", "")


@pytest.mark.parametrize(("capability", "dtype"), [((6, 1), torch.float32), ((7, 5), torch.float16)])
@pytest.mark.slow
def test_a_card_without_bfloat16_gets_a_type_that_it_has(lm, capability, dtype):
    with stand_in("cuda"):
        torch.cuda.get_device_capability.return_value = capability
        model = overfit(COLOURS, lm, device="cuda", precision="auto", tune="lora", steps=1)
        assert model._model.lm.dtype == dtype


@pytest.fixture
def no_compiler():
    """As torch's CUDA builds do, this sends outer products to Triton. The stand-in's products are the CPU's."""

    def compile_kernel(*_):
        raise RuntimeError(NO_COMPILER)

    registry.register_op_override("triton", "aten", "bmm", "CPU", lambda a, _: a.shape[2] == 1, compile_kernel)
    registry.reenable_op_overrides(enable_dsl_names="triton")
    registry._register_all_overrides()
    yield
    registry.deregister_op_overrides(disable_dsl_names="triton")


def test_a_gpu_needs_no_compiler(colours, no_compiler):
    with pytest.raises(RuntimeError, match=NO_COMPILER):
        torch.bmm(torch.ones(2, 3, 1), torch.ones(2, 1, 3))
    with stand_in("cuda"):
        model = graftlm.load(colours, device="cuda")
        assert [result.text for result in model.generate(COLOURS[:2])] == ["apple", "sky"]


def test_importing_and_choosing_the_cpu_leave_torchs_settings_alone(no_compiler):
    runpy.run_path(hardware.__file__)["choose_device"]("cpu")
    assert torch.backends.python_native.triton.enabled


@pytest.mark.parametrize("method", ["psa", "prefix"])
@pytest.mark.parametrize(
    ("error", "said"), [(RuntimeError(NO_COMPILER), NO_COMPILER), (torch.OutOfMemoryError(), "ran out of memory")]
)
def test_the_probe_does_not_blame_the_lm_for_the_machines_error(lm, method, error, said, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(LanguageModel, "forward", fail)
    with pytest.raises(GraftError, match=said):
        train(COLOURS, lm, method)
