"""An LM's weights without rounding and without LoRA's modules, made and written a few at a time."""

import json
import struct
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict, str_to_torch_dtype

from graftlm.core.errors import ModelError
from graftlm.core.pretrained import Reference, hushed
from graftlm.lm import families
from graftlm.lm.lora import adapters_by_weight, plain_state
from graftlm.lm.stored import StoredWeights

if TYPE_CHECKING:
    from graftlm.lm.causal import LanguageModel

PIECE = 1 << 20  # This many values are converted at once.


class Outline(Reference):
    """An LM that is only to be saved or exported. It loads with zeros for weights, which take no memory."""

    def load_model(self, model_class: Any, config: Any = None, **options: Any) -> Any:
        if hasattr(config, "quantization_config"):  # Only its own library can lay out such an LM.
            return super().load_model(model_class, config, **options)
        options |= {"device_map": "meta", "quantization_config": None, "experts_implementation": "eager"}
        model, report = super().load_model(model_class, config, **options)
        for module in model.modules():
            for name, meta in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                zeros = torch.zeros(meta.shape if meta.dim() < 2 else (), dtype=meta.dtype).expand(meta.shape)
                setattr(module, name, nn.Parameter(zeros, False) if isinstance(meta, nn.Parameter) else zeros)
            if type(module).forward is nn.Linear.forward:
                module.forward = partial(_times_zeros, module)
        model.is_outline = True
        return model, report


def _times_zeros(linear: nn.Linear, inputs: Tensor) -> Tensor:
    """Gives the probe its shapes, and `Prefill` the same paths for gradients, without spelling the matrix out."""
    return inputs[..., :1] * linear.weight[:, 0] + (0 if linear.bias is None else linear.bias)


def pieces(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yields a few rows at a time, on the host. A whole embedding table in float32 can take gigabytes."""
    tensor = torch.atleast_1d(tensor.detach())
    for rows in tensor.split(max(1, PIECE // max(1, tensor.shape[1:].numel()))):
        yield rows.to("cpu", dtype).contiguous()


class PlainWeights(Mapping[str, Tensor]):
    """Each weight is made when it is asked for, with LoRA added if `merged`. Tied weights have one name.

    An LM that holds its weights as they are gives those, since it may have been tuned. Any other is read from its
    files, and a weight that gets nothing added then comes in its stored type.
    """

    def __init__(self, lm: "LanguageModel", merged: bool) -> None:
        self._model, self._adapters = lm.model, adapters_by_weight(lm.model) if merged else {}
        self._stored: StoredWeights | None = None
        self._dtype: torch.dtype | None = None  # The type that is written, unless each weight keeps its own.
        if lm.bits or lm.rounded or getattr(lm.model, "is_outline", False):
            self._dtype = lm.dtype if merged else None
            self._open_files(lm)
        else:
            self._state = plain_state(lm.model)
        self._state = remove_tied_weights_from_state_dict(self._state, self._model)

    def _open_files(self, lm: "LanguageModel") -> None:
        """A model on the meta device tells the weights' names, and how transformers spells them in a file."""
        reference = Reference(lm.reference.name, lm.reference.revision)
        if reference.stamp() != lm.stamp:
            raise ModelError(f"The LM in {reference.name} has changed or gone since it was loaded.", "Load it again.")
        load = partial(reference.load_model, lm.auto_class, config := families.load_config(reference))
        device = None if hasattr(config, "quantization_config") else "meta"
        self._model = model = load(dtype=self._dtype or "auto", device_map=device)
        self._state, self._stored = plain_state(model), StoredWeights(reference) if device else None
        tied = model.all_tied_weights_keys
        needed = [name for name in self._state if self._state[name] is not self._state.get(tied.get(name))]
        if device and any(weight.is_meta for _, weight in self._parts(needed)):  # The files are pickled, for example.
            self._state, self._stored = plain_state(load(dtype="auto")), None
        # Some files hold a tied weight twice. On the meta device, transformers cannot see that both are the same.
        for name in tied.keys() & needed if self._stored else ():
            if torch.equal(*(next(self._parts([each]))[1] for each in (name, tied[name]))):
                del self._state[name]

    def _parts(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields what a file has for these weights. It may use other names, and may hold each expert apart."""
        prefix = f"{self._model.base_model_prefix}."  # GPT-2's files leave it out.
        for name, part in revert_weight_conversion(self._model, {name: self._state[name] for name in names}).items():
            for spelling in (name, name.removeprefix(prefix)):
                part = self._stored.read(spelling, part) if self._stored and part.is_meta else part
            yield name, part

    def _merged(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        with torch.no_grad():
            deltas = {
                name: self._adapters[name].get_delta_weight("default") for name in names if name in self._adapters
            }
            deltas = revert_weight_conversion(self._model, deltas)
        for name, part in self._parts(names):
            yield name, (part.detach() + deltas.pop(name)).to(self._type_of(part)) if name in deltas else part.detach()

    def _type_of(self, weight: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and weight.is_floating_point() else weight.dtype

    def __getitem__(self, name: str) -> Tensor:
        """This is for the families whose files differ from their models in names only."""
        [(_, weight)] = self._merged([name])
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def save(self, folder: Path) -> None:
        """Writes what `save_pretrained` does. safetensors' own writer needs all tensors at once."""
        is_packed = getattr(self._model, "hf_quantizer", None)
        with hushed():
            self._model.save_pretrained(folder, state_dict={})  # For a packed LM, its library supplies the weights.
        if is_packed:
            return
        # A file may join the matrices of neighbouring modules, so those are made together.
        names = sorted(self._state.keys() - set(self._model._keys_to_ignore_on_save or ()))
        groups = [list(group) for _, group in groupby(names, lambda name: name.rsplit(".", 2)[0])]
        layout = {name: (self._type_of(part), part.shape) for group in groups for name, part in self._parts(group)}
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        type_names, end = {dtype: name for name, dtype in str_to_torch_dtype.items()}, 0
        for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):  # That aligns all.
            offsets = [end, end := end + shape.numel() * dtype.itemsize]
            header[name] = {"dtype": type_names[dtype], "shape": list(shape), "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / "model.safetensors").open("wb") as file:
            start = file.write(struct.pack("<Q", len(text)) + text)
            for name, weight in (part for group in groups for part in self._merged(group)):
                file.seek(start + header[name]["data_offsets"][0])
                for piece in pieces(weight, layout[name][0]):
                    file.write(piece.flatten().view(torch.uint8).numpy().data)
