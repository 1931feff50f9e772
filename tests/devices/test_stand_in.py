"""The stand-in refuses what a GPU refuses. With `--device`, these tests hold a real one to the same claims."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from stand_in import stand_in

MIXTURES = {
    "add": lambda on_device, on_host: on_device + on_host,
    "cat": lambda on_device, on_host: torch.cat([on_device, on_host]),
    "view": lambda on_device, on_host: on_device[:1] * on_host,
    "index": lambda on_device, on_host: on_host[on_device.long()],
    "module": lambda on_device, on_host: torch.nn.Linear(2, 2)(on_device),
    "into a scalar": lambda on_device, on_host: on_host.sum().add_(on_device.sum()),
}
WAITS = {
    "item": lambda tensor: tensor.sum().item(),
    "if": lambda tensor: bool(tensor.any()),
    "mask": lambda tensor: tensor[tensor > 0],
    "to the host": lambda tensor: tensor.cpu(),
    "from the host": lambda tensor: tensor.new_tensor([1.0]),
    "a number into an element": lambda tensor: tensor.__setitem__(0, 2.0),
}


@pytest.mark.parametrize("mix", MIXTURES.values(), ids=MIXTURES)
def test_devices_do_not_mix(device, mix):
    with pytest.raises(RuntimeError, match=r"(?i)device|cpu"):
        mix(torch.ones(2, device=device), torch.ones(2))


@pytest.mark.also_on_mps
def test_scalars_indices_and_copies_may_cross(device):
    tensor = torch.zeros(3, device=device).copy_(torch.arange(3))
    result = tensor[torch.tensor([2, 1])] * torch.tensor(2.0)
    assert (result.device.type, result.cpu().device.type, result.tolist()) == (device, "cpu", [4, 2])


@pytest.mark.also_on_mps
def test_numpy_needs_a_copy_on_the_host_in_any_thread(device):
    tensor = torch.ones(2, device=device)
    with ThreadPoolExecutor(1) as pool:
        for convert in (tensor.numpy, lambda: pool.submit(tensor.numpy).result()):
            with pytest.raises(TypeError, match="to numpy"):
                convert()
    assert tensor.cpu().numpy().tolist() == [1, 1]


def test_a_generator_of_the_host_is_refused(device):
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device=device, generator=torch.Generator())


@pytest.mark.also_on_mps
def test_only_mps_lacks_float64(device):
    tensor = torch.ones(2, device=device)
    for make in (tensor.double, lambda: torch.ones(2, dtype=torch.float64).to(device)):
        if device == "mps":
            with pytest.raises(TypeError, match="float64"):
                make()
        else:
            assert make().dtype == torch.float64


def test_autocast_multiplies_in_half_precision_and_normalises_in_float32(device):
    matrix = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device, torch.float16):
        product, on_host = matrix @ matrix, torch.ones(2, 2) @ torch.ones(2, 2)
        shares = product.softmax(-1)
    shares.sum().backward()
    assert (product.dtype, shares.dtype, on_host.dtype) == (torch.float16, torch.float32, torch.float32)
    assert matrix.grad.device.type == device


def test_a_cuda_lstm_has_no_backward_pass_in_eval_mode(device):
    lstm, inputs = torch.nn.LSTM(2, 2).to(device), torch.ones(3, 1, 2, device=device)
    lstm(inputs)[0].sum().backward()
    assert lstm.weight_ih_l0.grad.any()
    if device == "cuda":
        with pytest.raises(RuntimeError, match="training mode"):
            lstm.eval()(inputs)[0].sum().backward()


# The rest are never on a real device, which a failed capture can leave unusable.


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_capture_refuses_to_wait(wait):
    with stand_in("cuda"):
        wait(tensor := torch.ones(2, device="cuda"))
        with pytest.raises(RuntimeError, match="when stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            wait(tensor)


def test_a_graph_runs_only_when_replayed_and_knows_only_the_memory_that_it_captured():
    with stand_in("cuda"):
        graph, counter, factor = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda"), 2
        with torch.cuda.graph(graph):
            output = counter.add_(1) * factor
        assert counter.item() == 0
        assert output.isnan().all()
        counter.fill_(10)
        counter.data, factor = torch.zeros(1, device="cuda"), 3
        graph.replay()
        assert (output.item(), counter.item()) == (22, 0)
