"""Saving and loading a model."""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from graftlm.config.settings import Dtype
from graftlm.core.messages import GraftError, first_line, warn
from graftlm.core.pretrained import Pretrained, Reference
from graftlm.data.writers import replace_file
from graftlm.lm.adapters import with_own_modules
from graftlm.lm.causal import LanguageModel
from graftlm.lm.tokenizer import Template, Tokenizer
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft, lm_dtype
from graftlm.model.spec import Spec
from graftlm.storage.card import write_card
from graftlm.storage.folder import MANIFEST, check_destination, commit, damaged, locked, open_folder, read_manifest

GRAFT_WEIGHTS = "graft.safetensors"
T = TypeVar("T")


def save_model(model: Graft, folder: Path, overwrite: bool, self_contained: bool) -> None:
    if bad := next((name for name, w in model.named_parameters() if w.requires_grad and not w.isfinite().all()), None):
        raise GraftError(f"The weights {bad} are infinite or NaN, so the model was not saved. Train with a lower --lr.")

    def fill(parts: Path) -> None:
        write_tensors(model.adapter_state_dict(), parts / GRAFT_WEIGHTS)
        model.template.tokenizer.save(parts / "tokenizer")
        model.lm.export(parts / "lm", model.lm.tuned or self_contained)
        if model.perception and (parts / "lm").is_dir():
            model.perception.tower.save(parts / "lm")
        for index, (_, encoder) in enumerate(model.columns):
            for part in encoder.modules():
                if isinstance(part, Pretrained):
                    part.export(parts / f"encoder-{index}", part.tuned or self_contained)

    spec = model.spec.model_dump() | {"columns": [column.model_dump() for column in model.columns.specs()]}
    manifest = {"graftlm_version": version("graftlm"), "self_contained": self_contained, "model": spec}
    manifest |= {"training": model.record}
    with locked(folder):
        check_destination(folder, overwrite)
        commit(folder, manifest, fill)
        write_card(folder, manifest)


def save_record(model: Graft, folder: Path) -> None:
    """Brings the training record and the card of a saved model up to date. The caller holds the lock."""
    try:
        manifest = read_manifest(folder) | {"training": model.record}
        replace_file(folder / MANIFEST, json.dumps(manifest, indent=2, ensure_ascii=False).encode() + b"\n")
    except GraftError as error:
        return warn(f"The model is saved, but its scores are not. {error}")
    write_card(folder, manifest)


class Shared:
    """Keeps the frozen LMs and tokenizers that earlier loads made, so that several models can share them."""

    def __init__(self, *earlier: Mapping[Hashable, Any]) -> None:
        self._made = {key: part for parts in earlier for key, part in parts.items()}
        self.used: dict[Hashable, Any] = {}  # What was asked of this one. Nothing else needs to stay in memory for it.

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self.used.setdefault(key, self._made[key])


def read_spec(manifest: dict[str, Any], folder: Path) -> Spec:
    try:
        return Spec.parse(manifest.get("model", {}))
    except (GraftError, TypeError, ValueError) as error:
        raise damaged(folder / MANIFEST, str(error)) from None


@dataclass(frozen=True)
class SavedModel:
    """A model folder whose files are as they were saved."""

    folder: Path
    manifest: dict[str, Any]
    parts: Path
    spec: Spec

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest, parts = open_folder(folder)
        stored = cls(folder, manifest, parts, spec := read_spec(manifest, folder))
        if stored.lm.name == spec.lm and spec.lm_stamp and stored.lm.stamp() not in (None, spec.lm_stamp):
            warn(f"The weights in {spec.lm} have changed since {folder} was trained on them. Restore them, or retrain.")
        return stored

    @property
    def lm(self) -> Reference:
        copy = self.parts / "lm"
        return Reference(str(copy)) if copy.is_dir() else Reference(self.spec.lm, self.spec.lm_revision)

    def digests(self, part: str) -> tuple[str, ...]:
        return tuple(digest for name, digest in sorted(self.manifest["sha256"].items()) if name.startswith(f"{part}/"))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(Reference(str(self.parts / "tokenizer")))

    def columns(self) -> Columns:
        columns = Columns(self.spec.columns)
        for index, (_, encoder) in enumerate(columns):
            encoder.stored = stored if (stored := self.parts / f"encoder-{index}").is_dir() else None
        return columns

    def load_weights(self, model: Graft, grown: bool = False) -> None:
        """If the model has `grown` by new labels, a tensor may have more rows. They start as copies of its first."""
        path = self.parts / GRAFT_WEIGHTS
        saved, weights = read_tensors(path), model.adapter_state_dict()
        # Before format 5, LoRA also got matrices in a multimodal LM's tower, which nothing used.
        parts = model.lm.tower_modules
        towers = tuple(f"{name}." for name, part in model.named_modules() if part in parts)
        saved = {name: tensor for name, tensor in saved.items() if not name.startswith(towers)}
        for name in sorted(saved.keys() | weights.keys()):
            if name not in saved or name not in weights:
                raise _misfit(path, "has no place for" if name in saved else "lacks", name)
            tensor = saved[name]
            if grown and tensor.dim() and (new_rows := len(weights[name]) - len(tensor)) > 0:
                tensor = torch.cat([tensor, *[tensor[:1]] * new_rows])
            if tensor.shape != weights[name].shape:
                raise _misfit(path, "has another shape for", name)
            weights[name].data.copy_(tensor)


def _misfit(path: Path, fault: str, name: str) -> GraftError:
    advice = "The LM or an encoder has changed since training; restore it, or retrain."
    return GraftError(f"{path} does not fit its model: it {fault} the tensor {name}. {advice}")


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise damaged(path, first_line(error)) from error


def load_trainable_state(model: Graft, path: Path) -> None:
    saved = read_tensors(path)
    for name, weight in model.trainable_state_dict().items():
        if name not in saved or saved[name].shape != weight.shape:
            raise damaged(path, f"its tensor {name} is missing or does not fit the model")
        weight.data.copy_(saved[name])


def write_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)


@torch.inference_mode(False)
def load_model(folder: Path, device: torch.device, dtype: Dtype | None = None, shared: Shared | None = None) -> Graft:
    stored, is_shared, shared = SavedModel.open(folder), shared is not None, shared or Shared()
    spec, columns = stored.spec.replace(dtype=dtype or stored.spec.dtype), stored.columns()
    tokenizer = shared.get(stored.digests("tokenizer"), stored.tokenizer)
    kept_as = lm_dtype(spec.dtype, spec.tune, stored.lm, device)
    loaded_as = (tokenizer.size, kept_as, spec.lm_bits, device, bool(columns.perceived))

    def same_lm(load: Callable[[], LanguageModel]) -> LanguageModel:
        lm = shared.get((stored.digests("lm") or (stored.lm, stored.lm.stamp()), *loaded_as), load)
        return with_own_modules(lm) if spec.tune == "lora" and is_shared else lm

    with torch.random.fork_rng(devices=[]):  # The new layers' random values must not use up the caller's seed.
        model = Graft(spec, columns, Template(tokenizer, spec.frame), stored.lm, kept_as, device, same_lm)
    stored.load_weights(model)
    model.record = stored.manifest.get("training", {})
    model.self_contained = stored.manifest.get("self_contained", False)
    return model
