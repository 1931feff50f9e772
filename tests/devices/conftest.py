import pytest
import torch
from stand_in import stand_in


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        real = metafunc.config.getoption("device")
        stand_ins = ["cuda", "mps"] if metafunc.definition.get_closest_marker("also_on_mps") else ["cuda"]
        metafunc.parametrize("device", [real] if real else stand_ins, indirect=True)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A library that wants to download kernels for the GPU fails the test, even where it could."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def device(request, monkeypatch):
    """The name of a GPU: the real one that `--device` names, or else a stand-in."""
    if request.config.getoption("device"):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # so that float32 means what it does on a CPU
        yield request.param
    else:
        with stand_in(request.param):
            yield request.param


@pytest.fixture
def replays(device, monkeypatch):
    """A list that gains each CUDA graph that is replayed."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph) or replay(graph))
    return replayed
