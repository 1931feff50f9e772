"""Rounds an LM one matrix at a time, keeps the result in the cache, and maps it from there."""

import io
import mmap
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from filelock import FileLock
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graftlm.config.settings import Rounding
from graftlm.core.cells import fingerprint
from graftlm.core.messages import progress, warn
from graftlm.core.paths import cache_folder, stamp_of
from graftlm.core.pretrained import Reference
from graftlm.kernel import library
from graftlm.lm.families import context_length
from graftlm.lm.rounded.linear import RoundedLinear
from graftlm.lm.rounded.matrix import Layout, RoundedMatrix, input_sizes
from graftlm.lm.stored import StoredWeights

VERSION = 1  # It names the files, so it must rise with every change to how a matrix is rounded or laid out.
SAMPLE_TOKENS = 384  # More of the sample would hardly change the sizes that are learned from it.
KEPT_SECONDS = 30 * 24 * 3600  # Writing a file removes those that nothing has opened for this long.
HEAD_BITS = 8  # The head is a small part of a large LM, and nothing after it evens its errors out.

Encode = Callable[[str], Sequence[int]]  # The LM's tokenizer.
Run = Callable[[Tensor], Tensor]  # It gives the LM's final states for rows of token ids.


class RoundedWeights:
    """Takes over the blocks' linear layers and the head. The rest is made float32, but for the embedding table."""

    def __init__(self, model: Any, decoder: nn.Module, reference: Reference, encode: Encode) -> None:
        """Until `use` is called, the layers have stand-ins for their matrices."""
        self.reference, self.stored, self.encode = reference, StoredWeights(reference), encode
        self.library = library.load(library.usable_variants()[0])
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.context, self.table_rows = context_length(model.config), len(table.weight)
        self.modules = [*(module for module in decoder.modules() if isinstance(module, nn.Linear | Conv1D)), head]
        self._names = {weight: name for name, weight in model.named_parameters()}
        matrices = {module.weight for module in self.modules}
        for weight in self._names.keys() - {table.weight}:
            if weight not in matrices:
                weight.data = self.read(weight).to(torch.float32, copy=True)
            elif self._names[weight] in self.stored:  # On Windows, transformers has read it into memory.
                weight.data = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
        self._names = {weight: name for weight, name in self._names.items() if weight in {*matrices, table.weight}}
        table.register_forward_hook(lambda module, arguments, output: output.float())
        self.linears = [RoundedLinear(partial(self._matrix, each), each.bias, self.library) for each in self.modules]
        for module in self.modules:
            vars(module)["forward"] = partial(_stand_in, _shape(module)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def read(self, weight: Tensor) -> Tensor:
        """Returns one of the LM's weights, in a way that leaves none of it in memory afterwards."""
        return self.stored.read(self._names.get(weight, ""), weight)

    def _matrix(self, module: Any) -> Tensor:
        return self.read(module.weight).T if isinstance(module, Conv1D) else self.read(module.weight)

    def use(self, form: Rounding | None, run: Run) -> None:
        """With no form, the products are exact and slow. `run` is needed if the cache lacks the form."""
        for module, linear in zip(self.modules, self.linears, strict=True):
            vars(module)["forward"] = linear
            linear.take(None)
        if form:
            bits = [*[int(form[-1])] * (len(self.modules) - 1), HEAD_BITS]
            layouts = [Layout(*_shape(module), own) for module, own in zip(self.modules, bits, strict=True)]
            sizes = [layout.bytes for layout in layouts]
            parts = self._memory(form, sum(sizes), partial(self._round, form, layouts, run)).split(sizes)
            for linear, layout, part in zip(self.linears, layouts, parts, strict=True):
                linear.take(RoundedMatrix(layout, part, self.library))

    def _memory(self, form: Rounding, size: int, write: Callable[[BinaryIO], None]) -> Tensor:
        """Returns all the matrices' bytes. Without a cache that can be written, they are rounded into memory."""
        folder = self.reference.folder
        stamps = [(path.name, stamp_of(path)) for path in sorted(folder.glob("*model*"))] if folder else []
        key = fingerprint([VERSION, self.reference.name, self.reference.revision, self.reference.stamp(), stamps])
        path = cache_folder() / "rounded" / f"{key[:32]}-{size}.{form}"
        try:
            if not _is_whole(path, size):
                _write_once(path, size, write)
            with suppress(OSError):
                os.utime(path)
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # torch warns that it is read-only.
                return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8)
        except OSError as error:
            fault = f"Cannot keep the rounded LM in {path.parent} ({error.strerror}), so the next run rounds it again."
            warn(f"{fault} Set GRAFTLM_CACHE to a folder with room for {size / 1e9:.1f} GB.")
        write(held := io.BytesIO())
        return torch.frombuffer(held.getbuffer(), dtype=torch.uint8)

    def _sample(self) -> Tensor:
        """Returns the tokens [1, T] of a text that has a little of many kinds."""
        ids = self.encode(files(__package__).joinpath("sample.txt").read_text("utf-8"))
        return torch.tensor([ids[: min(SAMPLE_TOKENS, self.context)]], device="cpu").clamp(max=self.table_rows - 1)

    @torch.no_grad()
    def _round(self, form: Rounding, layouts: list[Layout], run: Run, file: BinaryIO) -> None:
        """Runs the LM on the sample. Each matrix is rounded when the pass reaches it, and dropped after its product."""

        def round_one(index: int, _: nn.Module | None, arguments: tuple[Tensor, ...]) -> None:
            for other in self.linears:
                other.take(None)
            # Matrices that have one input get the same factors, so the kernel rounds that input once.
            linear, sizes = self.linears[index], input_sizes(arguments[0].flatten(0, -2))
            linear.take(matrix := RoundedMatrix.of(linear.read(), layouts[index].bits, self.library, sizes))
            file.seek(sum(layout.bytes for layout in layouts[:index]))
            file.write(matrix.memory.numpy().data)
            advance(1)

        with progress(f"Rounding the LM to {form}, once", len(layouts)) as advance, ExitStack() as hooks:
            for index, module in enumerate(self.modules[:-1]):
                hooks.enter_context(module.register_forward_pre_hook(partial(round_one, index)))
            round_one(len(layouts) - 1, None, (run(self._sample()),))


def _shape(module: Any) -> tuple[int, int]:
    """Returns a layer's outputs and inputs."""
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


def _stand_in(outputs: int, inputs: Tensor) -> Tensor:
    """A matrix that only picks inputs. It lets the probe try the LM's wiring exactly, and without reading a weight."""
    return inputs[..., (7 * torch.arange(outputs, device=inputs.device) + 1) % inputs.shape[-1]] / 2


def _is_whole(path: Path, size: int) -> bool:
    return (stamp_of(path) or (0,))[0] == size


def _write_once(path: Path, size: int, write: Callable[[BinaryIO], None]) -> None:
    """The file gets its name only when it is whole. Another process that wants it waits, and then finds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name("lock")):
        if _is_whole(path, size):
            return
        for old in path.parent.glob("*.int?"):
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    old.unlink()
        unfinished = path.with_name("unfinished")
        try:
            with unfinished.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
