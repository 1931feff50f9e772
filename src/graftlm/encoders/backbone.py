"""The pretrained networks that input kinds start from. A backbone is frozen behind a cache, or tuned with the model."""

import inspect
import io
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoConfig

from graftlm.core.cells import digest_of
from graftlm.core.errors import GraftError, ModelError, first_line
from graftlm.core.messages import progress
from graftlm.core.networks import Pretrained
from graftlm.core.pretrained import Reference, hushed
from graftlm.encoders.base import Encoder
from graftlm.encoders.layers import apply_to_rows, mlp
from graftlm.media.cache import has_entry, read_entry, write_entry

CACHE_VERSION = 1  # Raise it when a change to decoding or pooling changes the features.
MAX_HELD_BYTES = 2**30  # Without a cache that can be written, this much of the features stays in memory.
# Checkpoints often lack these weights, and the states that we take do not depend on them.
_UNUSED_WEIGHTS = ("pooler.", "masked_spec_embed", "mask_token")


class FeatureCache:
    """The float32 features of one frozen model with one set of `settings`, on the disk under their items' digests."""

    def __init__(self, model: Reference, settings: Mapping[str, Any]) -> None:
        identity = [CACHE_VERSION, model.name, model.revision, _file_stamps(Path(model.name)), settings]
        self.section = f"features/{digest_of(json.dumps(identity, sort_keys=True).encode())}"
        self._held: dict[str, bytes] = {}  # The entries that could not be written to the disk.
        self._held_bytes = 0
        self.grows = True  # The server turns it off, so that requests leave nothing behind.

    def __contains__(self, digest: str) -> bool:
        """Whether there is an entry. `get` may still find it damaged."""
        return digest in self._held or has_entry(self.section, digest)

    def get(self, digest: str) -> np.ndarray | None:
        data = self._held.get(digest) or read_entry(self.section, digest)
        return np.load(io.BytesIO(data), allow_pickle=False) if data else None

    def put(self, digest: str, features: np.ndarray) -> None:
        if not self.grows:
            return
        buffer = io.BytesIO()
        np.save(buffer, features, allow_pickle=False)
        data = buffer.getvalue()
        if not write_entry(self.section, digest, data) and self._held_bytes < MAX_HELD_BYTES:
            self._held[digest] = data
            self._held_bytes += len(data)


def _file_stamps(folder: Path) -> list[tuple[str, int, int]]:
    """A local model has no revision, so its files' sizes and times stand in for one."""
    if not (folder.is_absolute() and folder.is_dir()):
        return []
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


class Loaded(NamedTuple):
    network: Any
    preprocessor: Any


class BackboneBatch(NamedTuple):
    inputs: list[Any]  # For each distinct item: its features if the network is frozen, and else the network's input.
    order: list[int]  # For each item, its place in `inputs`.


class Backbone(Pretrained):
    """Computes the float32 features [S, D] of items, such as pictures. Each item has a `digest` of its content.

    The network always runs in evaluation mode, even when it is tuned. Batch norm then keeps its statistics, and there
    is no dropout or time masking, so an item's features do not depend on its batch.
    """

    what: ClassVar[str]  # What messages call the items.
    example: ClassVar[str]  # A model that suits them.
    input_names: ClassVar[tuple[str, ...]]  # A suitable network has one of these as its `main_input_name`.
    batch_size: ClassVar[int] = 8

    def __init__(
        self, reference: Reference, stored: Path | None, tune: bool, settings: Mapping[str, Any], subfolder: str = ""
    ) -> None:
        """A copy in the `subfolder` of `stored` is read in place of `reference`. `settings` shape the features."""
        super().__init__()
        names_commit = len(reference.revision or "") == 40 and not Path(reference.name).is_dir()
        stored = stored / subfolder if stored and (stored / subfolder / "config.json").is_file() else None
        self.reference = reference if stored or names_commit else reference.pinned()  # Pinning may ask the Hub.
        self.tuned, self.settings, self.subfolder = tune, settings, subfolder
        self.source = Reference(str(stored.resolve())) if stored else self.reference
        self.cache = FeatureCache(self.source, {"items": self.what, **settings})
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self._loaded: Loaded | None = None  # It is not a submodule, so a frozen network stays out of the state dict.
        if tune:
            self.network = self.loaded().network

    def load(self, config: Any) -> Loaded:
        """Loads the network, through `load_weights`, and its preprocessor."""
        raise NotImplementedError

    def preprocess(self, loaded: Loaded, item: Any) -> Any:
        """Decodes an item into the network's input, on the CPU."""
        raise NotImplementedError

    def encode(self, network: Any, inputs: Iterable[Any]) -> list[Tensor]:
        """Returns the features of preprocessed items that are on the network's device."""
        raise NotImplementedError

    def blank(self) -> Any:
        """Returns a small item to try the network on, for `feature_shape`."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    def feature_shape(self) -> torch.Size:
        """Returns the shape of one position's features. Configs name it in many ways, so a real call finds it."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                return self.features([self.blank()])[0].shape[1:]
        except GraftError:
            raise
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            raise self.unsuitable(f"a trial failed with: {first_line(error).rstrip('.')}") from error

    def prepare(self, items: Sequence[Any]) -> None:
        """Fills the cache."""
        if self.tuned:
            return
        missing = list({item.digest: item for item in items if item.digest not in self.cache}.values())
        with progress(f"Encoding {self.what}", len(missing)) as advance:
            for _ in self._compute(missing):
                advance()

    def collate(self, items: Sequence[Any]) -> BackboneBatch:
        """Decodes the items for a tuned network. For a frozen one, it reads their features or else computes them."""
        distinct = {item.digest: item for item in items}
        if self.tuned:
            with torch.autocast("cpu", enabled=False):  # A spectrogram is made with a matrix product.
                inputs = [self.preprocess(self.loaded(), item) for item in distinct.values()]
        else:
            arrays = {digest: found for digest in distinct if (found := self.cache.get(digest)) is not None}
            arrays.update(self._compute([item for digest, item in distinct.items() if digest not in arrays]))
            inputs = [torch.from_numpy(arrays[digest]) for digest in distinct]
        places = dict(zip(distinct, count()))
        return BackboneBatch(inputs, [places[item.digest] for item in items])

    def forward(self, batch: BackboneBatch) -> list[Tensor]:
        features = batch.inputs
        if self.tuned:
            with nullcontext() if self.device.type == "cuda" else torch.autocast(self.device.type, enabled=False):
                features = [row.float() for row in self.encode(self.network, batch.inputs)]
        return [features[place] for place in batch.order]

    def features(self, items: Sequence[Any]) -> list[Tensor]:
        return self(send_to_device(self.collate(items), self.device))

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    def export(self, folder: Path, weights: bool) -> None:
        if weights:
            with hushed():
                for part in self.loaded():
                    part.save_pretrained(folder / self.subfolder)

    def loaded(self) -> Loaded:
        if self._loaded is None:
            with self._isolated():
                self._loaded = self.load(self.source.load(AutoConfig))
        return self._loaded

    def share(self, get: Callable[[Hashable, Callable[[], Any]], Any]) -> None:
        """A server loads a frozen network once for all its models, and stores no features of its requests."""
        self.cache.grows = False
        if not self.tuned:
            self._loaded = get((self.what, self.source), self.loaded)

    def load_weights(self, config: Any, network_class: Any = None, part: str = "") -> Any:
        """Loads the network, by default as AutoModel does, and returns its submodule `part`."""
        network_class = network_class or MODEL_MAPPING.get(type(config), None)
        if isinstance(network_class, tuple | list):
            network_class = network_class[0]
        if getattr(network_class, "main_input_name", None) not in self.input_names:
            raise self.unsuitable(f"it is a {config.model_type} model, made for other input")
        has_pooler = "add_pooling_layer" in inspect.signature(network_class.__init__).parameters
        options = {"add_pooling_layer": False} if has_pooler else {}
        whole, report = self.source.load_model(
            network_class, config, dtype=torch.float32, output_loading_info=True, **options
        )
        network = whole.get_submodule(part).requires_grad_(self.tuned)
        for name, weight in network.named_parameters(prefix=part):
            if name in report["missing_keys"]:
                if not any(unused in name for unused in _UNUSED_WEIGHTS):
                    raise self.unsuitable(f"its files lack the weight {name}")
                weight.requires_grad_(False).zero_()
        return network.eval()

    def unsuitable(self, reason: str) -> ModelError:
        fix = f"Set the column's model to one like {self.example}, with --set columns.NAME.model=MODEL."
        return ModelError(f"The model {self.reference.name!r} cannot encode {self.what}: {reason}.", fix)

    def _compute(self, items: Sequence[Any]) -> Iterator[tuple[str, np.ndarray]]:
        """Runs the frozen network a batch at a time, caches the features, and yields them with their digests."""
        for start in range(0, len(items), self.batch_size):
            loaded, batch = self.loaded(), items[start : start + self.batch_size]
            with self._isolated():
                inputs = (send_to_device(self.preprocess(loaded, item), self.device) for item in batch)
                rows = self.encode(loaded.network.to(self.device), inputs)
            for item, row in zip(batch, rows, strict=True):
                self.cache.put(item.digest, features := row.float().cpu().numpy())
                yield item.digest, features

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Keeps the caller's modes from changing the features, and a cache miss from changing its random numbers."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            yield


class BackboneEncoder(Encoder):
    """An input kind whose vectors are a backbone's features, passed through a new MLP."""

    class Options(Encoder.Options):
        model: str
        """The pretrained encoder: a name on the Hugging Face Hub, or a folder."""
        revision: str | None = None
        """Its branch, tag or commit."""
        tune: bool = False
        """Whether its weights train too. Then its outputs cannot be cached."""

    values_are, takes_values_lazily = "media", True
    backbone_class: ClassVar[type[Backbone]]
    backbone_options: ClassVar[set[str]]  # The options that shape its features.
    media_type: ClassVar[str]
    subfolder = ""  # Where its networks are within the column's folder, if it is part of another encoder.

    @property
    def goes_through_tower(self) -> bool:
        return bool(self.options.read)

    @property
    def projects(self) -> bool:
        return not self.goes_through_tower

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64", "contentMediaType": self.media_type}

    def check(self) -> None:
        if not self.goes_through_tower:
            Reference(self.options.model, self.options.revision).pinned()

    def build(self, width: int) -> None:
        asked, record = [self.options.model, self.options.revision], self.stats.get("backbone", {})
        recorded = record.get("asked") == asked
        reference = Reference(record["name"], record["revision"]) if recorded else Reference(*asked)
        settings = self.options.model_dump(include=self.backbone_options)
        self.backbone = self.backbone_class(reference, self.stored, self.options.tune, settings, self.subfolder)
        if not recorded:
            pinned, features = self.backbone.reference, self.backbone.to(self.device).feature_shape()[-1]
            record = {"asked": asked, "name": pinned.name, "revision": pinned.revision, "width": features}
            self.stats = self.stats | {"backbone": record}
        self.mlp = nn.Sequential(nn.LayerNorm(record["width"]), *mlp(record["width"], width))

    def project(self, features: list[Tensor]) -> list[Tensor]:
        """Returns each item's features after the MLP, [S_i, width]."""
        if features[0].shape[-1] != self.stats["backbone"]["width"]:
            fault = f"The encoder {self.backbone.source.name!r} is not the one that this model was trained with."
            raise ModelError(fault, "Put the original back, or train again.")
        return apply_to_rows(self.mlp, [self.standardise(row) for row in features])

    def standardise(self, features: Tensor) -> Tensor:
        return features
