"""`--from`: a trained model as the start of a run. Its parts are fixed, and its labels may grow."""

from collections.abc import Mapping
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError
from graftlm.data.schema import InputColumn, Schema
from graftlm.data.table import Table, match_column
from graftlm.inference.rows import check_columns
from graftlm.methods.base import methods
from graftlm.storage.folder import read_manifest
from graftlm.storage.hub import find_model
from graftlm.storage.models import Stored, read_spec

OF_THE_COLUMNS = ("input", "kind", "as_text", "columns", "kinds", "prompt", "chat")


class Base(Stored):
    @property
    def digest(self) -> str:
        return fingerprint(self.manifest["sha256"])

    def schema(self, table: Table, settings: TrainSettings) -> Schema:
        target, group = table.find(settings.target or ""), settings.group and table.find(settings.group)
        ignored = [table.find(name) for name in settings.ignore]
        if taken := next((own.name for own in self.spec.columns if match_column(own.name, [target, *ignored])), None):
            raise GraftError(f"{taken!r} is an input of the model in --from, so it cannot be the target or ignored.")
        check_columns(table, self.columns(), [*self.spec.other_columns, *ignored, target, group or target])
        inputs = [InputColumn(own.name, own.kind, "as in the model") for own in self.spec.columns]
        return Schema(target, group or None, inputs, {})


def open_base(name: str) -> Base:
    return Base.open(find_model(name))


def inherit(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with those that the model in `from_` fixes. One that contradicts it is refused."""
    folder = find_model(given["from_"])
    manifest = read_manifest(folder)
    spec = read_spec(manifest, folder)
    fixed = {key: getattr(spec, key) for key in ("lm", "lm_revision", "method", "tune", "lora_rank", "lm_bits")}
    fixed |= spec.method_options
    kind = methods[spec.method]
    if not kind.method_spec(kind.Options.parse(spec.method_options)).trains:
        raise GraftError(f"The model in {folder} is {spec.method}, so it has nothing to train further. Drop --from.")
    # What that model's own run was given may be given again, so that one config serves both.
    earlier = manifest.get("training", {}).get("settings", {})
    fixed |= {key: earlier[key] for key in OF_THE_COLUMNS if key in earlier}
    parsed = TrainSettings.parse({key: own for key, own in given.items() if key in TrainSettings.model_fields}).given()
    options = {key: own for key, own in given.items() if key in spec.method_options}
    parsed |= kind.Options.parse(spec.method_options | options).model_dump(include=set(options))
    for key, value in parsed.items():
        if key in fixed and value not in (fixed[key], earlier.get(key)):
            raise GraftError(
                f"{key}={value!r} cannot be given with --from: the LM, the method and the inputs are those of the "
                f"model in {folder}. Drop it, or train a new model."
            )
    usual = {key: own for key in ("max_source_tokens", "max_target_tokens") if (own := earlier.get(key))}
    usual |= {"target": spec.target, "strip_html": spec.strip_html, "dtype": spec.dtype}
    return usual | {"self_contained": manifest.get("self_contained", False)} | dict(given) | fixed
