"""Brings what earlier releases stored into today's form, so that no other code asks for its age."""

from typing import Any

Json = dict[str, Any]


def migrated_spec(manifest: Json) -> Json:
    """Returns the manifest's `model` in today's format."""
    spec = manifest["model"]
    return _with_fields(spec) if manifest["format_version"] < 8 else spec


def _with_fields(spec: Json) -> Json:
    """Up to format 7, a lone text was no field, and its lexicon had a key of its own.

    Before format 4 there was no lexicon. Such a model must state every fact, unless its inputs only set the tone.
    """
    spec = dict(spec)
    lexicon = spec.pop("lexicon", None) or {"must_state": [] if spec["few_inputs"] else None}
    if not spec.get("fields"):
        return spec | {"fields": [{"name": spec["target"]}], "lexicons": {spec["target"]: lexicon}}
    texts = [each["name"] for each in spec["fields"] if each["kind"] == "text"]
    lexicons: Json = {name: {"must_state": []} for name in texts if name not in spec["lexicons"]}
    return spec | {"lexicons": spec["lexicons"] | lexicons}
