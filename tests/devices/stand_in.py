"""A stand-in for a CUDA or MPS device, on which a GPU's usual mistakes fail although there is only a CPU.

    with stand_in("cuda"):
        torch.ones(2, device="cuda") + torch.ones(2)  # raises, as on a GPU

Every tensor is really on the CPU. Those that were sent to the device have a flag on their storage, which their views
therefore share. `StandIn` sees each call into torch: it refuses what the device would, and flags the results.

It says nothing about a GPU's kernels, rounding, memory or speed. Its streams run at once, so it finds no race between
them, and `torch.compile` returns its function unchanged. `torch.cuda.is_available()` stays false, because libraries
remember the answer for longer than a test: ask for the device by name.
"""

import re
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # which notes torch's functions when it is imported, and must not find the stand-in's
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# The host needs a value from these, or the size of their result depends on one. It must wait for the device.
READ_VALUES = {
    *("item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("__repr__", "__format__", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
# Arithmetic takes a scalar tensor from the host as a number. These do not.
REFUSE_HOST_SCALARS = {"cat", "stack", "embedding", "index_select", "gather", "scatter", "scatter_add"}
IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__iand__", "__ior__"}
# These look at a tensor's description only, or rebind it, as `weight.data = ...` does.
PLACE_NOTHING = {"device", "_parse_to", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
# Python functions that are followed inside: a backward pass recomputes blocks, and attention is cast call by call.
FOLLOWED = {"backward", "multi_head_attention_forward"}


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_stand_in")


def _refuse_backward(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


@cache
def autocast_rules():
    """Which operations CUDA's autocast runs in half precision, in float32, or in their widest input's type.

    They are read from the header that torch was built from. MPS, whose lists are not in a header, gets the same.
    """
    header = Path(torch.__file__).with_name("include").joinpath("ATen", "autocast_mode.h").read_text(encoding="utf-8")
    macros = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", header.replace("\\\n", " ")))
    lists = {"LOWER_PRECISION_FP": "half", "FP32": "float32", "FP32_SET_OPT_DTYPE": "float32", "PROMOTE": "widest"}
    rules = {name: rule for macro, rule in lists.items() for name in re.findall(r" _\((\w+)", macros[macro])}
    # Python has other names for some of those, and for functions that are made of them.
    rules |= dict.fromkeys(("__matmul__", "__rmatmul__", "lstm", "gru"), "half")
    return rules | dict.fromkeys(("__pow__", "__rpow__", "norm", "cross_entropy"), "float32")


class StandIn(TorchFunctionMode):
    """While one of its methods runs, torch does not call it again, so tensors show as the CPU tensors that they are."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.device = kind, torch.device(kind, 0)
        self.captures = {}  # the graph that each thread is capturing
        self.sync_debug_mode = 0  # torch has one for the whole process
        self.waits = []  # the cause of each time that the host has waited

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._property(function, args[0])
        if name in PLACE_NOTHING:
            return function(*args, **kwargs)
        if name in FOLLOWED:
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "copy_":
            if is_on_device(args[0]) != is_on_device(args[1]) and not (kwargs.get("non_blocking") or any(args[2:])):
                self.wait("a copy to or from the host")
            return self._run(function, args, kwargs)
        kwargs.pop("pin_memory", None)
        if name in FROM_DATA:
            return self._from_data(name, function, args, kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        if kwargs.get("device") is not None:
            if not self._is_this_device(kwargs["device"]):
                return function(*args, **kwargs)
            kwargs["device"] = "cpu"
        elif any(map(is_on_device, inputs)):
            self._check(name, args, kwargs, inputs)
        else:
            return function(*args, **kwargs)
        return self._compute(name, function, args, kwargs)

    def wait(self, cause):
        """The host waits for the device. A capture runs nothing, so there it could wait for ever."""
        self.waits.append(cause)
        if threading.get_ident() in self.captures:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        if self.sync_debug_mode in (2, "error"):
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")

    def _is_this_device(self, device):
        return isinstance(device, int) or torch.device(device).type == self.kind

    def _property(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cpu", "is_cuda", "is_mps", "grad") or not is_on_device(tensor):
            return value
        if name == "grad":  # autograd makes it out of our sight
            return self._place(value)
        return self.device if name == "device" else name == f"is_{self.kind}"

    def _place(self, result):
        for tensor in tensors_in([result]):
            if self.kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype, which the MPS framework doesn't support")
            tensor.untyped_storage().on_stand_in = True
        return result

    def _run(self, function, args, kwargs):
        graph = self.captures.get(threading.get_ident())
        return graph.record(function, args, kwargs) if graph else function(*args, **kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        was_on_device, dtype, non_blocking = is_on_device(tensor), None, kwargs.get("non_blocking")
        if name in ("cpu", "cuda"):
            to_device = name == "cuda"
        elif args and isinstance(args[0], Tensor):
            to_device, dtype = is_on_device(args[0]), args[0].dtype
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
            to_device = was_on_device if device is None else self._is_this_device(device)
        if to_device != was_on_device and not non_blocking:
            self.wait("a copy to or from the host")
        options = {"dtype": dtype or tensor.dtype, "copy": copy or to_device != was_on_device}
        return self._place(self._run(Tensor.to, (tensor,), options)) if to_device else tensor.to(**options)

    def _from_data(self, name, function, args, kwargs):
        data, device = args[-1] if args else kwargs["data"], kwargs.get("device")
        if device is None:  # `new_tensor` follows its tensor, and the others their data
            to_device = bool(args) and isinstance(args[0], Tensor) and is_on_device(args[0])
        else:
            to_device = self._is_this_device(device)
        was_on_device = isinstance(data, Tensor) and is_on_device(data)
        if to_device != was_on_device or (not was_on_device and any(map(is_on_device, tensors_in([data])))):
            self.wait("a copy to or from the host")
        result = self._run(function, args, kwargs | {"device": "cpu"} if to_device else kwargs)
        result = result if to_device == was_on_device else result.clone()  # it may share the data's memory
        return self._place(result) if to_device else result

    def _compute(self, name, function, args, kwargs):
        if (generator := kwargs.get("generator")) is not None and generator.device.type == "cpu":
            raise RuntimeError(f"Expected a '{self.kind}' device type for generator but found 'cpu'")
        if torch.is_autocast_enabled(self.kind) and name in autocast_rules() and kwargs.get("out") is None:
            args, kwargs = self._autocast(autocast_rules()[name], (args, kwargs))
        if (
            name == "scaled_dot_product_attention"
            and self.kind == "mps"
            and (args[4:5] or [kwargs.get("dropout_p")])[0]
        ):
            raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout")
        if name == "histc" and not args[0].is_floating_point():  # a CPU cannot count integers
            return self._place(function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        result = self._run(function, args, kwargs)
        if name in ("lstm", "gru") and self.kind == "cuda" and result[0].requires_grad:
            is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
            if not args[7 if is_packed else 6]:  # the argument `train`
                result[0].register_hook(_refuse_backward)
        packing = name in ("_pack_padded_sequence", "_pad_packed_sequence")  # whose second result, lengths, is not sent
        self._place(result[0] if packing else result)
        return result

    def _autocast(self, rule, arguments):
        dtype = torch.get_autocast_dtype(self.kind) if rule == "half" else torch.float32
        if rule == "widest" and all(tensor.dtype != dtype for tensor in tensors_in(arguments[0])):
            return arguments

        def cast(tensor):
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and is_on_device(tensor)
            return self._move("to", tensor, dtype) if eligible else tensor

        return tree_map_only(Tensor, cast, arguments)

    def _check(self, name, args, kwargs, inputs):
        """Of a call with at least one tensor on the device."""
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        counts_from_tensor = name == "repeat_interleave" and len(inputs) > 1 and kwargs.get("output_size") is None
        if name in READ_VALUES or counts_from_tensor or (name == "where" and len(args) + len(kwargs) == 1):
            self.wait(name)
        if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
            inputs = self._check_indexing(*args[:3])
        elif name == "_pack_padded_sequence" and is_on_device(args[1]):
            raise RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got one on {self.device}")
        elif name in ("_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru"):
            inputs = [tensor for tensor in inputs if tensor.is_floating_point()]  # not the lengths
        on_host = [tensor for tensor in inputs if not is_on_device(tensor) and not tensor.is_meta]
        in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        for tensor in on_host if len(on_host) < len(inputs) else ():
            if tensor.dim() or name in REFUSE_HOST_SCALARS or (in_place and tensor is args[0]):
                raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {self.device} and cpu")

    def _check_indexing(self, tensor, index, value=None):
        """Returns the tensors that must be on one device. The indices of a tensor on the device may be anywhere."""
        parts = index if isinstance(index, tuple) else (index,)
        indices, has_list = tensors_in(parts), any(isinstance(part, list) for part in parts)
        if not is_on_device(tensor) and any(part.dim() and is_on_device(part) for part in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if has_list or not all(part.dim() and part.dtype != torch.bool and is_on_device(part) for part in indices):
            self.wait("indexing by a mask, a scalar tensor or indices from the host")
        is_slice = not has_list and not any(part.dim() for part in indices)
        crosses = value is not None and is_on_device(tensor) != (isinstance(value, Tensor) and is_on_device(value))
        # A number fills a slice without a copy, unless the slice is a scalar too.
        is_number = not getattr(value, "ndim", 0)
        if crosses and not (is_number and is_slice and is_on_device(tensor) and tensor[index].dim()):
            self.wait("a copy to or from the host")
        return [] if is_slice else tensors_in([tensor, value])


class Graph:
    """A CUDA graph: calls that are replayed on the memory that they were captured with, without the Python between."""

    def __init__(self):
        self.calls = []
        self.memory = {}  # each storage that the calls touch, with its bytes before the capture, or None if it is new

    def record(self, function, args, kwargs):
        for tensor in tensors_in((*args, *kwargs.values())):
            if (storage := tensor.untyped_storage()) not in self.memory and is_on_device(tensor):
                self.memory[storage] = storage.clone()
        # An alias keeps the address and shape that a tensor has now, whatever becomes of it.
        arguments = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = function(*args, **kwargs)  # for the shapes; `undo` takes its effects back
        outputs = [tensor.detach() for tensor in tensors_in([result])]
        for tensor in outputs:
            self.memory.setdefault(tensor.untyped_storage(), None)
        self.calls.append((function, *arguments, outputs))
        return result

    def undo(self):
        """A real capture computes nothing: old tensors keep their values, and new ones hold rubbish until a replay."""
        for storage, before in self.memory.items():
            if before is not None:
                storage.copy_(before)
            elif hasattr(storage, "on_stand_in"):
                storage.fill_(255)
        self.memory.clear()

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for function, args, kwargs, outputs in self.calls:
                for output, fresh in zip(outputs, tensors_in([function(*args, **kwargs)]), strict=True):
                    if output.data_ptr() != fresh.data_ptr():
                        output.copy_(fresh)


def _cuda_functions(mode):
    """What takes the place of `torch.cuda`'s functions: an Ampere card with 16 GB, none of it in use."""

    @contextmanager
    def capture(graph, *_, **__):
        mode.captures[threading.get_ident()] = graph
        try:
            yield
        finally:
            del mode.captures[threading.get_ident()]
            with torch._C.DisableTorchFunction():
                graph.undo()

    def synchronize(*_):
        mode.wait("synchronize")

    class StreamOrEvent:  # a class, since libraries that are imported meanwhile name it in annotations
        def __init__(self, *_, **__):
            self.synchronize, self.query = synchronize, lambda: True
            self.record = self.wait = self.wait_stream = self.wait_event = lambda *_: None

    answers = {"get_device_capability": (8, 0), "is_bf16_supported": True, "mem_get_info": (2**34, 2**34)}
    answers |= {"device": nullcontext(), "stream": nullcontext(), "graph_pool_handle": (0, 0)}
    answers |= {"memory_reserved": 0, "empty_cache": None, "memory_allocated": 0}
    answers |= {"max_memory_allocated": 0, "reset_peak_memory_stats": None}
    return {name: mock.Mock(return_value=answer) for name, answer in answers.items()} | {
        **dict.fromkeys(("Stream", "current_stream", "Event"), StreamOrEvent),
        "synchronize": synchronize,
        "CUDAGraph": Graph,
        "graph": capture,
        "get_sync_debug_mode": lambda: mode.sync_debug_mode,
        "set_sync_debug_mode": lambda level: setattr(mode, "sync_debug_mode", level),
    }


def _mps_functions():
    """A GPU that may take 16 GB, and holds nothing."""
    answers = {"recommended_max_memory": 2**34, "driver_allocated_memory": 0, "current_allocated_memory": 0}
    return {name: mock.Mock(return_value=answer) for name, answer in (answers | {"empty_cache": None}).items()}


def _varlen_attention(query, key, value, query_starts, key_starts, longest_query, longest_key, **options):
    """FlashAttention's kernel for packed rows. Its causal mask ends at each row's last key, and it leaves rubbish in
    the gradients of keys that belong to no row.
    """
    assert options["window_size"] == (-1, 0) and query_starts.dtype == key_starts.dtype == torch.int32
    assert query.dtype == key.dtype == value.dtype != torch.float32 and query.is_cuda and key_starts.is_cuda
    assert query.shape[2] == key.shape[2] == value.shape[2] and query.shape[2] % 8 == 0
    with torch._C.DisableTorchFunction():
        queries, keys, outputs = query_starts.tolist(), key_starts.tolist(), []
        key, value = (part.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        for part in (key, value) if key.requires_grad and value.requires_grad else ():
            part.register_hook(lambda grad: torch.cat([grad[: keys[-1]], grad[keys[-1] :] + torch.nan]))
        for own, seen in zip(map(slice, queries, queries[1:]), map(slice, keys, keys[1:]), strict=True):
            scores = torch.einsum("qhd,khd->hqk", query[own].float(), key[seen]) * options["scale"]
            _, count, slots = scores.shape
            assert count <= longest_query and slots <= longest_key
            hidden = torch.ones(count, slots, dtype=torch.bool).triu(slots - count + 1)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), value[seen]))
        output = torch.cat(outputs).to(query.dtype)
        output.untyped_storage().on_stand_in = True
    return output


def _leave_uncompiled(function=None, **_):
    return _leave_uncompiled if function is None else function


@contextmanager
def stand_in(kind):
    """Inside, the device "cuda" or "mps" exists, also for the threads that start there."""
    mode, run_thread = StandIn(kind), threading.Thread._bootstrap_inner

    def run_thread_in_mode(thread):
        with mode:
            run_thread(thread)

    # The device's random numbers are the CPU's.
    functions = {"get_rng_state": lambda *_: torch.get_rng_state(), "set_rng_state": lambda *_: None}
    functions |= _cuda_functions(mode) if kind == "cuda" else _mps_functions()
    # Checkpointing notes a saved tensor's device from inside a call, and compares it outside of one.
    comparisons = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
    with ExitStack() as stack:
        for patch in (
            mock.patch.multiple(f"torch.{kind}", **functions),
            mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: kind != "cuda"),
            mock.patch("torch.nn.attention.varlen.varlen_attn", _varlen_attention),
            mock.patch("torch.backends.mps.is_macos_or_newer", lambda *_: True),
            mock.patch("torch.compile", _leave_uncompiled),
            mock.patch("torch.nn.RNNBase.flatten_parameters"),  # which calls cuDNN
            mock.patch.dict("torch.utils.checkpoint._allowed_determinism_checks_to_fns", comparisons),
            mock.patch.object(threading.Thread, "_bootstrap_inner", run_thread_in_mode),
            mode,
        ):
            stack.enter_context(patch)
        yield mode
