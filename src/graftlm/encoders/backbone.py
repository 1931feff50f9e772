"""Input kinds that start from a pretrained network, which is frozen behind a cache or tuned with the model."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.core.console import progress
from graftlm.core.errors import GraftError, first_line
from graftlm.core.pretrained import Pretrained, Reference, hushed
from graftlm.encoders.base import Encoder
from graftlm.encoders.feature_cache import FeatureCache
from graftlm.encoders.layers import apply_to_rows, mlp

# Checkpoints often lack these, and the states that we take do not depend on them.
_UNUSED_WEIGHTS = ("pooler.", "masked_spec_embed", "mask_token")


@dataclass(frozen=True)
class Loaded:
    network: Any
    preprocessor: Any


class Backbone(Pretrained):
    """Gives each item, which has a `digest`, its float32 features [S, D]. A subclass knows one kind of item.

    The network always runs as in evaluation, also when tuned: batch norm keeps its statistics, and there is
    no dropout or time masking, so an item's features do not depend on its batch.
    """

    what: ClassVar[str]  # the items, in messages
    example: ClassVar[str]  # a model that suits them
    input_names: ClassVar[tuple[str, ...]]  # a suitable network's `main_input_name`
    batch_size: ClassVar[int] = 8

    def __init__(self, reference: Reference, stored: Path | None, tune: bool, settings: Mapping[str, Any]) -> None:
        """`stored` is a folder from `export`, read in place of `reference`. `settings` are all that shape features."""
        super().__init__()
        self.reference = reference if stored or _names_commit(reference) else reference.pinned()
        self.tuned = tune
        self.source = Reference(str(stored.resolve())) if stored else self.reference
        self.cache = FeatureCache(self.source, {"items": self.what, **settings})
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self._loaded: Loaded | None = None  # no submodule, so that loading leaves the state_dict as it was
        if tune:
            self.network = self.loaded().network

    def load_preprocessor(self) -> Any:
        raise NotImplementedError

    def load_network(self, config: Any) -> Any:
        """Picks the network's class and the part of it to keep, and calls `load_weights`."""
        raise NotImplementedError

    def encode(self, loaded: Loaded, items: Sequence[Any]) -> list[Tensor]:
        raise NotImplementedError

    def blank(self) -> Any:
        """A small item to try the network on."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    def feature_shape(self) -> torch.Size:
        """Of one position, from a real call: configs name it in many ways. This also shows whether the model works."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                return self([self.blank()])[0].shape[1:]
        except GraftError:
            raise
        except (TypeError, ValueError, AttributeError, IndexError, KeyError, RuntimeError) as error:
            raise self.unsuitable(f"a trial failed with: {first_line(error).rstrip('.')}") from error

    def prepare(self, items: Sequence[Any]) -> None:
        """Fills the cache."""
        if self.tuned:
            return
        missing = list({item.digest: item for item in items if item.digest not in self.cache}.values())
        with progress(f"Encoding {self.what}", len(missing)) as advance:
            for start in range(0, len(missing), self.batch_size):
                advance(len(self._compute(missing[start : start + self.batch_size])))

    def forward(self, items: Sequence[Any]) -> list[Tensor]:
        distinct = {item.digest: item for item in items}
        if self.tuned:
            with nullcontext() if self.device.type == "cuda" else torch.autocast(self.device.type, enabled=False):
                rows = self.encode(self.loaded(), list(distinct.values()))
            features = {digest: row.float() for digest, row in zip(distinct, rows, strict=True)}
        else:
            arrays = {digest: found for digest in distinct if (found := self.cache.get(digest)) is not None}
            missing = [item for digest, item in distinct.items() if digest not in arrays]
            for start in range(0, len(missing), self.batch_size):
                arrays |= self._compute(missing[start : start + self.batch_size])
            features = {digest: torch.from_numpy(array).to(self.device) for digest, array in arrays.items()}
        return [features[item.digest] for item in items]

    def train(self, mode: bool = True) -> "Backbone":
        super().train(False)
        return self

    def export(self, folder: Path, weights: bool) -> None:
        if weights:
            loaded = self.loaded()
            with hushed():
                loaded.network.save_pretrained(folder)
                loaded.preprocessor.save_pretrained(folder)

    def loaded(self) -> Loaded:
        if self._loaded is None:
            from transformers import AutoConfig

            with self._isolated():
                network = self.load_network(self.source.load(AutoConfig)).eval()
                self._loaded = Loaded(network, self.load_preprocessor())
        return self._loaded

    def share(self, get: Callable[[Hashable, Callable[[], Loaded]], Loaded]) -> None:
        """For a server: loads now, or takes a frozen network that `get` already has, and stores no features."""
        self.cache.grows = False
        if not self.tuned:
            self._loaded = get((self.what, self.source), self.loaded)

    def load_weights(self, config: Any, network_class: Any = None, part: str = "") -> Any:
        """Loads the network, by default AutoModel's, and returns its submodule `part`."""
        from transformers import MODEL_MAPPING

        network_class = network_class or MODEL_MAPPING.get(type(config), None)
        if isinstance(network_class, tuple | list):
            network_class = network_class[0]
        if getattr(network_class, "main_input_name", None) not in self.input_names:
            raise self.unsuitable(f"it is a {config.model_type} model, made for other input")
        options = {"add_pooling_layer": False} if "add_pooling_layer" in _arguments(network_class) else {}
        whole, report = self.source.load_model(
            network_class, config, dtype=torch.float32, output_loading_info=True, **options
        )
        network = whole.get_submodule(part).requires_grad_(self.tuned)
        for name, weight in network.named_parameters(prefix=part):
            if name in report["missing_keys"]:
                if not any(unused in name for unused in _UNUSED_WEIGHTS):
                    raise self.unsuitable(f"its files lack the weight {name}")
                weight.requires_grad_(False).zero_()
        return network

    def unsuitable(self, reason: str) -> GraftError:
        return GraftError(
            f"The model {self.reference.name!r} cannot encode {self.what}: {reason}. "
            f"Set the column's model to one like {self.example}, with --set columns.NAME.model=MODEL."
        )

    def _compute(self, items: Sequence[Any]) -> dict[str, np.ndarray]:
        loaded = self.loaded()
        with self._isolated():
            loaded.network.to(self.device)
            arrays = [row.float().cpu().numpy() for row in self.encode(loaded, items)]
        for item, array in zip(items, arrays, strict=True):
            self.cache.put(item.digest, array)
        return {item.digest: array for item, array in zip(items, arrays, strict=True)}

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Keeps the caller's modes out of what is kept, and a cache miss out of the caller's random numbers."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            yield


def _names_commit(reference: Reference) -> bool:
    """Whether it names a commit, so that the hub need not be asked."""
    return len(reference.revision or "") == 40 and not Path(reference.name).is_dir()


def _arguments(network_class: Any) -> Mapping[str, Any]:
    return inspect.signature(network_class.__init__).parameters


class BackboneEncoder(Encoder):
    class Options(Settings):
        model: str
        """The pretrained encoder: a name on the Hugging Face Hub, or a folder."""
        revision: str | None = None
        """Its branch, tag or commit."""
        tune: bool = False
        """Whether its weights train too. Then its outputs cannot be cached."""

    def make_backbone(self, reference: Reference) -> Backbone:
        raise NotImplementedError

    def check(self) -> None:
        Reference(self.options.model, self.options.revision).pinned()

    def build(self, width: int) -> None:
        asked = [self.options.model, self.options.revision]
        record = self.stats.get("backbone", {})
        if record.get("asked") == asked:
            self.backbone = self.make_backbone(Reference(record["name"], record["revision"]))
        else:
            self.backbone = self.make_backbone(Reference(*asked)).to(self.device)
            pinned, features = self.backbone.reference, self.backbone.feature_shape()[-1]
            record = {"asked": asked, "name": pinned.name, "revision": pinned.revision, "width": features}
            self.stats = self.stats | {"backbone": record}
        self.mlp = nn.Sequential(nn.LayerNorm(record["width"]), *mlp(record["width"], width))

    def project(self, items: Sequence[Any]) -> list[Tensor]:
        """Each item's features after the MLP, [S_i, width]."""
        features = self.backbone(items)
        if features[0].shape[-1] != self.stats["backbone"]["width"]:
            raise GraftError(
                f"The encoder {self.backbone.source.name!r} is not the one that this model was trained with. "
                "Put the original back, or train again."
            )
        return apply_to_rows(self.mlp, [self.standardise(row) for row in features])

    def standardise(self, features: Tensor) -> Tensor:
        return features
