"""One GGUF file. llama.cpp's own converter is a script in its repository, so only its library is used here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from graftlm.core.errors import ModelError
from graftlm.core.messages import progress
from graftlm.lm.plain import pieces

Type = gguf.GGMLQuantizationType


def cannot_hold(what: str) -> ModelError:
    fix = "Export with --format transformers, and give that folder to llama.cpp's convert_hf_to_gguf.py."
    return ModelError(f"graftlm cannot write {what} as GGUF.", fix)


@dataclass
class Contents:
    architecture: str
    keys: dict[str, Any] = field(default_factory=dict)

    def under(self, prefix: str, keys: Mapping[str, Any]) -> None:
        self.keys |= {f"{prefix}.{key}": value for key, value in keys.items() if value is not None}

    def write(self, path: Path, tensors: Callable[[], Iterator[tuple[str, Tensor]]], bits: int) -> None:
        """The tensors are made twice and never kept, since the header has their types, which their values decide."""
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if bits == 16 else gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.keys.items():
            is_count = type(value) is int and key != "general.sampling.top_k"
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        types = {}
        for name, tensor in tensors():
            types[name] = _type_of(name, tensor, bits)
            block, size = gguf.GGML_QUANT_SIZES[types[name]]
            writer.add_tensor_info(name, tuple(tensor.shape), None, tensor.numel() // block * size, types[name])  # type: ignore[arg-type]
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout
            file = writer.fout[0]  # The library writes only whole tensors.
            writer.write_padding(file, file.tell())
            with progress(f"Writing {path.name}", len(types)) as advance:
                for name, tensor in tensors():
                    for piece in pieces(tensor, torch.float32):
                        file.write(gguf.quantize(piece.numpy(), types[name]).data)
                    writer.write_padding(file, file.tell())
                    advance()


def _type_of(name: str, tensor: Tensor, bits: int) -> Type:
    """llama.cpp takes only the matrices that it multiplies by in fewer bits, and 8 bits come in blocks of a row."""
    if tensor.dim() != 2 or "position_embd" in name or ".conv." in name:
        return Type.F32
    if max(-float(tensor.min()), float(tensor.max())) > torch.finfo(torch.float16).max:
        return Type.F32
    return Type.Q8_0 if bits == 8 and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[Type.Q8_0][0] == 0 else Type.F16
