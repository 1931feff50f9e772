"""Saving and loading a model."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from graftlm.config.judging import Judging
from graftlm.config.settings import Dtype, Quantize, Rounding
from graftlm.core.errors import GraftError, ModelError, SettingError
from graftlm.core.messages import warn
from graftlm.core.networks import Pretrained
from graftlm.core.paths import user_path
from graftlm.core.pretrained import Reference
from graftlm.encoders.base import Encoder
from graftlm.lm import families
from graftlm.lm.adapters import with_own_modules
from graftlm.lm.causal import LanguageModel
from graftlm.lm.plain import Outline
from graftlm.lm.tokenizer import Template, Tokenizer
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft, lm_dtype, rounding_obstacle
from graftlm.model.preprocessor import histories_of
from graftlm.model.spec import Spec
from graftlm.model.verdicts import Assessor
from graftlm.storage.card import write_card
from graftlm.storage.folder import (
    JUDGES,
    MANIFEST,
    check_destination,
    commit,
    locked,
    manifest_bytes,
    open_folder,
    read_manifest,
    read_spec,
    reading,
)
from graftlm.storage.judges import copy_judges
from graftlm.storage.migrations import earlier_journal_keys, migrated_tensors
from graftlm.tables.io.writers import replace_file
from graftlm.verdict.calibration import Calibration

GRAFT_WEIGHTS = "graft.safetensors"
T = TypeVar("T")


def save_model(model: Graft, folder: Path, overwrite: bool, self_contained: bool, with_judges: bool = True) -> None:
    """A `self_contained` folder gets a copy of every frozen network, and `with_judges` of the judges too."""
    if bad := next((name for name, w in model.named_parameters() if w.requires_grad and not w.isfinite().all()), None):
        raise ModelError(f"The weights {bad} are infinite or NaN, so nothing was saved.", "Train with a lower --lr.")
    outside = [part for part in networks(model) if not (part.tuned or self_contained)]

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
        if self_contained and with_judges:
            copy_judges(model, parts / JUDGES)

    # A commit names its weights, so an encoder from the Hub needs no digest. An LM's tells whether --lm has a copy.
    named = [part.reference for part in outside if part is not model.lm and not part.reference.revision]
    lm = model.lm.reference
    if model.lm in outside and (lm.name, lm.stamp()) == (model.spec.lm, model.spec.lm_stamp):  # It may have changed.
        named.append(lm)
    digests = {each.name: digest for each in named if (digest := each.digest(with_config=not each.revision))}
    spec = model.spec.as_json() | {"columns": [column.model_dump() for column in model.columns.specs()]}
    manifest = {"graftlm_version": version("graftlm"), "self_contained": self_contained, "model": spec}
    manifest |= {"digests": digests, "training": model.record}
    with locked(folder):
        check_destination(folder, overwrite)
        was_here = Path(lm.name).is_dir() and folder.resolve() in Path(lm.name).resolve().parents
        commit(folder, manifest, fill)
        write_card(folder, manifest)
        if was_here and not Path(lm.name).is_dir():  # The save has replaced the copy that the LM came from.
            copy = folder.absolute() / read_manifest(folder)["parts"] / "lm"
            base = Reference(model.spec.lm, model.spec.lm_revision)
            model.lm.find_files_at(Reference(str(copy)) if copy.is_dir() else base)


def networks(model: Graft) -> list[Pretrained]:
    """Returns all of a model's pretrained networks. A transcriber is otherwise made only when a row needs it."""
    for _, encoder in model.columns:
        if encoder.values_are == "media" and encoder.reads:
            encoder.prepare_text([])
    return list(model.pretrained().values())


def save_record(record: dict[str, Any], folder: Path) -> None:
    """Brings the training record and the card of a saved model up to date. The caller holds the lock."""
    try:
        manifest = read_manifest(folder) | {"training": record}
        replace_file(folder / MANIFEST, manifest_bytes(manifest))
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


@dataclass(frozen=True)
class SavedModel:
    """A model folder whose files are as they were saved."""

    folder: Path
    manifest: dict[str, Any]
    parts: Path
    spec: Spec

    @classmethod
    def open(cls, folder: Path, lm: str | os.PathLike[str] | None = None) -> Self:
        """`lm` is the folder that the base LM has moved to. The model then names that one."""
        manifest, parts = open_folder(folder)
        stored = cls(folder, manifest, parts, spec := read_spec(manifest, folder))
        if lm is None or lm == spec.lm:
            return stored
        if (parts / "lm").is_dir():
            warn(f"{folder} holds its own LM, so --lm is not used.")
            return stored
        if not user_path(lm).is_dir():
            raise SettingError(f"{lm} is not a folder.", f"Give --lm the one that holds {spec.lm}.")
        if not stored._is_base(moved := Reference(str(user_path(lm).resolve()))):
            version = f" at the commit {spec.lm_revision}" if spec.lm_revision else " as it was in training"
            fix = f"Give --lm a copy of {spec.lm}{version}."
            raise ModelError(f"{lm} is not the LM that {folder} was made from.", fix)
        return replace(stored, spec=spec.replace(lm=moved.name, lm_revision=None, lm_stamp=moved.stamp()))

    def _is_base(self, lm: Reference) -> bool:
        """Without a digest, it goes by the samples of a local LM's weights, or by the commit."""
        spec = self.spec
        if digest := self.manifest["digests"].get(spec.lm):
            return lm.digest(with_config=not spec.lm_revision) == digest
        if not spec.lm_revision:
            return spec.lm_stamp in (None, lm.stamp())
        if Path(lm.name).name == spec.lm_revision:  # This is a snapshot from the Hub's cache.
            return True
        if not (digest := Reference(spec.lm, spec.lm_revision).digest(with_config=False)):
            fix = "Where it can be fetched, run `graftlm export DIR --out PATH --format graftlm`. Bring that folder."
            raise ModelError(f"{self.folder} has no digest of {spec.lm} to check another copy against.", fix)
        return lm.digest(with_config=False) == digest

    @cached_property
    def lm(self) -> Reference:
        """The base LM. One from a local folder must be there, and be what the model was trained on."""
        if (copy := self.parts / "lm").is_dir():
            return Reference(str(copy))
        lm = Reference(self.spec.lm, self.spec.lm_revision)
        if not lm.revision and not Path(lm.name).is_dir():
            fix = "Say where it is, with --lm FOLDER."
            raise ModelError(f"The LM of {self.folder} is no longer in {lm.name}.", fix)
        if not lm.revision and not self._is_base(lm):
            fix = "Restore it, or retrain. Or give --lm a copy of the original."
            raise ModelError(f"The LM in {lm.name} has changed since {self.folder} was trained on it.", fix)
        return lm

    def rounding(self, device: torch.device, dtype: Dtype | None, asked: Quantize | None) -> Rounding | None:
        """Returns the form that the LM loads in. The saved one is for a CPU, and gives way to a type."""
        form = asked or (self.spec.quantize if device.type == "cpu" and dtype in (None, "auto") else None)
        if form is None or form == "none":
            return None
        if obstacle := rounding_obstacle(self.spec, families.load_config(self.lm), device):
            warn(f"The LM is not quantised, and runs as it was saved: {obstacle}.")
        return None if obstacle else form

    def digests(self, part: str) -> tuple[str, ...]:
        return tuple(digest for name, digest in sorted(self.manifest["sha256"].items()) if name.startswith(f"{part}/"))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(Reference(str(self.parts / "tokenizer")))

    def template(self, columns: Columns, tokenizer: Tokenizer | None = None) -> Template:
        histories = histories_of(self.spec.recipe, columns, self.spec.method_options)
        return Template(tokenizer or self.tokenizer(), self.spec.frame, histories)

    def assessor(self, judging: Judging, device: torch.device) -> Assessor:
        """Gives verdicts as the loaded model would under its stored rules, but loads no weights."""
        columns = self.columns()
        return Assessor(self.spec, columns, self.template(columns), self.spec.decoding, judging, device)

    def columns(self) -> Columns:
        for name, digest in self.manifest["digests"].items():
            if name != self.manifest["model"]["lm"] and Reference(name).digest(with_config=True) != digest:
                fault = "has changed" if Path(name).is_dir() else "is gone"
                fix = "Put the original back, or retrain."
                raise ModelError(f"The encoder in {name} {fault}, and {self.folder} was trained on it.", fix)
        columns = Columns(self.spec.columns)
        columns.constants = list(self.spec.constants)
        for index, (_, encoder) in enumerate(columns):
            stored = self.parts / f"encoder-{index}"
            for part in (part for part in encoder.modules() if isinstance(part, Encoder)):
                part.stored = stored if stored.is_dir() else None
        return columns

    def load_weights(self, model: Graft, grown: bool = False) -> None:
        if unused := _copy_tensors(path := self.parts / GRAFT_WEIGHTS, model, model.adapter_state_dict(), grown):
            raise _misfit(path, "has no place for", min(unused))

    def save_calibration(self, target: str, calibration: Calibration) -> None:
        """Replaces only the manifest, in one step. It gets today's format, so an older graftlm asks for an upgrade."""
        with locked(folder := self.folder):
            if (manifest := read_manifest(folder))["parts"] != self.parts.name:
                raise ModelError(f"{folder} got another model while it was being calibrated.", "Calibrate again.")
            manifest["model"].setdefault("calibrations", {})[target] = calibration.model_dump()
            manifest["model"] = read_spec(manifest, folder).as_json()
            replace_file(folder / MANIFEST, manifest_bytes(manifest))


def load_trainable_state(model: Graft, path: Path) -> None:
    _copy_tensors(path, model, model.trainable_state_dict())


def _copy_tensors(path: Path, model: Graft, weights: dict[str, torch.Tensor], grown: bool = False) -> set[str]:
    """Returns the names of the file's other tensors.

    If the model has `grown` by new labels, a tensor may have more rows. They start as copies of its first.
    """
    parts = model.lm.tower_modules
    towers = tuple(f"{name}." for name, part in model.named_modules() if part in parts)
    saved = migrated_tensors(read_tensors(path), weights, towers)
    for name, weight in weights.items():
        if (tensor := saved.get(name)) is None:
            raise _misfit(path, "lacks", name)
        if grown and tensor.dim() and (new_rows := len(weight) - len(tensor)) > 0:
            tensor = torch.cat([tensor, *[tensor[:1]] * new_rows])
        if tensor.shape != weight.shape:
            raise _misfit(path, "has another shape for", name)
        weight.data.copy_(tensor)
    return saved.keys() - weights.keys()


def _misfit(path: Path, fault: str, name: str) -> ModelError:
    fix = "The LM or an encoder has changed since training; restore it, or retrain."
    return ModelError(f"{path} does not fit its model: it {fault} the tensor {name}.", fix)


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with reading(path, SafetensorError):
        return load_file(path)


def write_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)


@torch.inference_mode(False)
def load_model(
    folder: Path | SavedModel,
    device: torch.device,
    dtype: Dtype | None = None,
    shared: Shared | None = None,
    lm: str | os.PathLike[str] | None = None,
    quantize: Quantize | None = None,
    outline: bool = False,
) -> Graft:
    """With `outline`, the LM's weights stay in their files. Such a model can be saved and exported, but not run."""
    stored = folder if isinstance(folder, SavedModel) else SavedModel.open(folder, lm)
    is_shared, shared = shared is not None, shared or Shared()
    spec, columns = stored.spec.replace(dtype=dtype or stored.spec.dtype), stored.columns()
    tokenizer = shared.get(stored.digests("tokenizer"), stored.tokenizer)
    kept_as = lm_dtype(spec.dtype, spec.tune, stored.lm, device)
    form = None if outline else stored.rounding(device, dtype, quantize)
    loaded_as = (tokenizer.size, form or kept_as, spec.lm_bits, device, bool(columns.perceived))

    def same_lm(load: Callable[[], LanguageModel]) -> LanguageModel:
        lm = shared.get((stored.digests("lm") or (stored.lm, stored.lm.stamp()), *loaded_as), load)
        return with_own_modules(lm) if spec.tune == "lora" and is_shared else lm

    source = Outline(stored.lm.name, stored.lm.revision) if outline else stored.lm
    with torch.random.fork_rng(devices=[]):  # The new layers' random values must not use up the caller's seed.
        model = Graft(spec, columns, stored.template(columns, tokenizer), source, kept_as, device, same_lm, form)
    stored.load_weights(model)
    model.record, model.self_contained = stored.manifest["training"], stored.manifest["self_contained"]
    model.earlier_keys = partial(earlier_journal_keys, model.record, spec.dtype)
    return model
