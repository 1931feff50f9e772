"""Turns a user's keys, a config file and the model in --from into a run's checked settings."""

from collections.abc import Mapping
from typing import Any

from graftlm.config.base import merge, read_config
from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings
from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError, choices
from graftlm.data.schema import InputColumn, Schema
from graftlm.data.table import Table, match_column
from graftlm.inference.rows import check_columns
from graftlm.methods.base import Method, methods
from graftlm.storage.folder import read_manifest
from graftlm.storage.models import Stored, find_model, read_spec


def with_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are given, over those of the file that `config` names."""
    given = {key: value for key, value in values.items() if value is not None}
    if config := given.pop("config", None):
        stored = read_config(config)
        if given.keys() & {"epochs", "steps"}:  # either one replaces the file's budget
            stored = {key: value for key, value in stored.items() if key not in ("epochs", "steps")}
        given = merge(stored, given)
    return {"from_" if key == "from" else key: value for key, value in given.items()}  # Python reserves the word


def parse_settings(values: Mapping[str, Any]) -> tuple[TrainSettings, Method.Options]:
    """Splits one flat set of keys into the common settings and the method's."""
    given = with_config(values)
    given = inherit(given) if given.get("from_") else given
    settings = TrainSettings.parse({key: given.pop(key) for key in list(given) if key in TrainSettings.model_fields})
    options = methods[settings.method].Options
    if unknown := next((key for key in given if key not in options.model_fields), None):
        if owners := " or ".join(
            name for name in sorted(methods.items) if unknown in methods[name].Options.model_fields
        ):
            raise GraftError(f"The setting {unknown!r} belongs to --method {owners}, not to {settings.method}.")
        advice = f"Write decoding.{unknown} to store it as a default." if unknown in Decoding.model_fields else None
        known = [*TrainSettings.model_fields, *options.model_fields]
        raise GraftError(f"Unknown setting {unknown!r}. {advice or choices(unknown, known)}")
    Decoding().overridden(settings.decoding, "decoding.")
    chosen = options.parse(given)
    method_spec = methods[settings.method].method_spec(chosen)
    if settings.as_text and method_spec.some_kind:
        raise GraftError(f"--as-text allows no encoder, and {method_spec.some_kind[1]} adds one. Drop one of the two.")
    if settings.label_smoothing and method_spec.no_smoothing:
        raise GraftError(f"label_smoothing cannot be used here: {method_spec.no_smoothing}. Drop one of the two.")
    return settings.replace(kinds=merge(method_spec.kinds, settings.kinds)) if method_spec.kinds else settings, chosen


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
