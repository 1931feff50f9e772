"""Saving and loading a model."""

from collections.abc import Callable, Hashable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file

from graftlm.config.training import Dtype
from graftlm.core.console import warn
from graftlm.core.pretrained import Pretrained, Reference
from graftlm.errors import GraftError
from graftlm.lm.template import Template
from graftlm.lm.vocabulary import Vocabulary
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft, lm_dtype
from graftlm.model.spec import Spec
from graftlm.storage.folder import MANIFEST, check_destination, commit, damaged, open_folder

OWN_WEIGHTS = "graft.safetensors"
T = TypeVar("T")


def save_model(model: Graft, record: dict[str, Any], folder: Path, overwrite: bool, self_contained: bool) -> None:
    """`record` is how the model was trained: kept for people, and not needed to load it."""
    check_destination(folder, overwrite)
    if bad := next((name for name, w in model.named_parameters() if w.requires_grad and not w.isfinite().all()), None):
        raise GraftError(f"The weights {bad} are infinite or NaN, so the model was not saved. Train with a lower --lr.")

    def fill(parts: Path) -> None:
        save_file({name: w.detach().cpu().contiguous() for name, w in model.own_weights().items()}, parts / OWN_WEIGHTS)
        model.template.vocabulary.save(parts / "tokenizer")
        model.lm.export(parts / "lm", model.lm.tuned or self_contained)
        for index, (_, encoder) in enumerate(model.columns):
            for part in encoder.modules():
                if isinstance(part, Pretrained):
                    part.export(parts / f"encoder-{index}", part.tuned or self_contained)

    spec = model.spec.model_dump() | {"columns": [column.model_dump() for column in model.columns.specs()]}
    manifest = {"graftlm_version": version("graftlm"), "self_contained": self_contained, "model": spec}
    commit(folder, manifest | {"training": record}, fill)


class Shared:
    """The frozen LMs and tokenizers that earlier loads made, by what they were made from."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _digests(manifest: dict[str, Any], part: str) -> tuple[str, ...]:
    return tuple(digest for name, digest in sorted(manifest["sha256"].items()) if name.startswith(f"{part}/"))


@torch.inference_mode(False)
def load_model(
    folder: Path, device: torch.device, dtype: Dtype | None = None, shared: Shared | None = None
) -> tuple[Graft, dict[str, Any]]:
    """The model and its folder's manifest."""
    (manifest, parts), shared = open_folder(folder), shared or Shared()
    try:
        spec = Spec.parse(manifest.get("model", {}))
    except GraftError as error:
        raise damaged(folder / MANIFEST, str(error)) from None
    spec = spec.replace(dtype=dtype or spec.dtype)
    columns = Columns(spec.columns)
    for index, (_, encoder) in enumerate(columns):
        encoder.stored = stored if (stored := parts / f"encoder-{index}").is_dir() else None
    source = Reference(str(parts / "lm")) if (parts / "lm").is_dir() else Reference(spec.lm, spec.lm_revision)
    if source.name == spec.lm and spec.lm_stamp and source.stamp() not in (None, spec.lm_stamp):
        warn(f"The weights in {spec.lm} have changed since {folder} was trained on them. Restore them, or retrain.")
    vocabulary = shared.get(_digests(manifest, "tokenizer"), partial(Vocabulary, Reference(str(parts / "tokenizer"))))
    kept_as = lm_dtype(spec.dtype, spec.tune, source, device)
    same_lm = partial(shared.get, (_digests(manifest, "lm") or source, vocabulary.size, kept_as, device))
    with torch.random.fork_rng(devices=[]):  # the new layers' first values are thrown away
        model = Graft(spec, columns, Template(vocabulary, spec.frame), source, kept_as, device, same_lm)
    saved, own = load_file(parts / OWN_WEIGHTS), model.own_weights()
    for name in sorted(saved.keys() | own.keys()):
        if name not in saved or name not in own or saved[name].shape != own[name].shape:
            fault = "lacks" if name not in saved else "has no place for" if name not in own else "has another shape for"
            raise GraftError(
                f"{parts / OWN_WEIGHTS} does not fit its model: it {fault} the tensor {name}. "
                "The LM or an encoder has changed since training; restore it, or retrain."
            )
        own[name].data.copy_(saved[name])
    return model, manifest
