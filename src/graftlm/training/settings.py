"""From the keys that a user gave to a run's checked settings."""

from collections.abc import Mapping
from typing import Any

from graftlm.config.base import merge, read_config
from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings
from graftlm.core.errors import GraftError, choices
from graftlm.methods.base import Method, methods
from graftlm.training.further import inherit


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
