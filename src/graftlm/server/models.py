"""The models that a server holds, by name. Models with the same LM, frozen or under LoRA, share it and its backend."""

import os
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftlm.config.serving import Serving
from graftlm.config.settings import Running
from graftlm.core.errors import SettingError, choices
from graftlm.core.hardware import choose_device
from graftlm.core.messages import warn
from graftlm.core.paths import user_path
from graftlm.engine.backend import Backend, Runtime
from graftlm.facts.words import CELL_CHARACTERS
from graftlm.model.graft import Graft
from graftlm.storage.folder import find_model, read_manifest
from graftlm.storage.models import Shared, load_model
from graftlm.storage.sharing import held_examples
from graftlm.web.errors import HTTPError

Folder = str | os.PathLike[str]  # A path, or a model's name on the Hub.


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    runtime: Runtime
    schemas: dict[str, dict[str, Any]]  # The JSON Schema of a cell, for each input column.
    created: int
    version: str  # It changes with every save.
    parts: Mapping[Hashable, Any]  # The frozen networks and backends that it has, for later models to share.

    @property
    def model(self) -> Graft:
        return self.runtime.model

    def max_characters(self, settings: Serving) -> int:
        """Other requests wait while a row is read, so by default only a model of long rows takes very long ones."""
        is_open = self.model.spec.has_long_rows and "max_characters" not in settings.model_fields_set
        return CELL_CHARACTERS if is_open else settings.max_characters

    def media_type(self, column: str) -> str | None:
        """Returns the type of file that the column takes, such as "image", if it takes files."""
        return self.schemas[column].get("contentMediaType", "").partition("/")[0] or None

    def card(self) -> dict[str, Any]:
        """Returns the model's entry in /v1/models: OpenAI's keys, and then graftlm's."""
        spec = self.model.spec
        inputs = {
            column.name: {"kind": column.kind, "optional": column.optional, "schema": self.schemas[column.name]}
            for column in spec.columns
        }
        card: dict[str, Any] = {"id": self.name, "object": "model", "created": self.created, "owned_by": "graftlm"}
        card |= {"version": self.version, "target": spec.target, "method": spec.method, "inputs": inputs}
        if not spec.codec.is_bare:
            card["targets"] = {each.name: each.model_dump(include={"kind", "blank", "values"}) for each in spec.fields}
        return card | {"decoding": spec.decoding.model_dump()}


class Models(dict[str, ServedModel]):
    """The models of one moment. A change of the server's models makes a new one."""

    described: dict[str, Any] | None = None  # The OpenAPI description of a server with these models.

    def named(self, name: Any) -> ServedModel:
        """Returns the model that a request names. If there is only one, the request need not name it."""
        if name is None and len(self) == 1:
            return next(iter(self.values()))
        if not self:
            raise HTTPError(404, "The server has no model now.", code="model_not_found")
        if not isinstance(name, str):
            fix = f'Name a model in "model". Choose from: {", ".join(self)}.'
            raise SettingError("The request names no model.", fix)
        if name not in self:
            raise HTTPError(404, f"There is no model {name[:200]!r}.", choices(name, self), "model_not_found")
        return self[name]


def name_of(folder: Folder) -> str:
    return Path(os.path.abspath(user_path(folder))).name  # noqa: PTH100 (`resolve` would rename a link.)


def name_folders(folders: Sequence[Folder]) -> dict[str, Folder]:
    named: dict[str, Folder] = {}
    for folder in folders:
        if (name := name_of(folder)) in named:
            fault = f"{named[name]} and {folder} would both be the model {name!r}."
            raise SettingError(fault, "Rename one of the folders.")
        named[name] = folder
    return named


def load_models(folders: dict[str, Folder], running: Running) -> Models:
    models = Models()
    for name, folder in folders.items():
        models[name] = load_served(name, folder, running, models)
    return models


def load_served(name: str, folder: Folder, running: Running, others: Models) -> ServedModel:
    """Reads all that the model needs from its folder, which may be replaced while it is served."""
    shared, path = Shared(*(served.parts for served in others.values())), find_model(folder)
    version = str(read_manifest(path).get("parts")).rpartition("-")[2]
    model = load_model(path, choose_device(running.device), running.dtype, shared, running.lm, running.quantize)
    if count := len(model.spec.frame.examples):
        warn(f"{name} holds {held_examples(count)}. A client's prompt may get it to repeat them.")
    backend = Backend.shared(model, running, shared.get)
    for part in model.pretrained().values():
        part.share(shared.get)
    if model.perception:
        model.perception.cache.grows = False
        getattr(model.perception.tower, "processor", None)  # This loads it while the folder is still there.
    schemas = {spec.name: encoder.json_schema() for spec, encoder in model.columns}
    runtime = Runtime(model, backend, judging=running.judging)
    return ServedModel(name, runtime, schemas, int(time.time()), version, shared.used)
