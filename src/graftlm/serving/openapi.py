"""The OpenAPI description. Its requests are typed from each model's own columns."""

from typing import Any

from graftlm.config.base import Settings
from graftlm.config.decoding import Decoding
from graftlm.serving.bodies import PREFIX
from graftlm.serving.context import ServerState
from graftlm.serving.middleware import OPEN, OPENAI
from graftlm.serving.models import Served
from graftlm.serving.openai_shapes import Chat, Completion
from graftlm.serving.routes import Answering

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
STRINGS: Schema = {"type": "array", "items": STRING}
FILE: Schema = {"type": "string", "format": "binary"}
TEXT: Schema = {
    "text": STRING,
    "logprob": {"type": "number"},
    "finish_reason": {"enum": ["stop", "length"]},
    "tokens": STRINGS,
    "token_logprobs": {"type": "array", "items": {"type": "number"}},
    "unsupported": STRINGS,
}
REFUSALS = {
    "401": "The API key is missing or wrong.",
    "403": "Another site's page sent it, and the server has no key.",
    "404": "There is no such model.",
    "408": "The body came too slowly.",
    "413": "The body is too large.",
    "429": "The queue is full.",
    "503": "The server is shutting down.",
}


def _object(properties: Schema, *required: str, **more: Any) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required), **more}


def _fields(settings: type[Settings]) -> Schema:
    return settings.model_json_schema()["properties"]


def _decoding(state: ServerState, served: Served | None = None) -> Schema:
    """Without defaults, which are each model's own, and which a form would fill in."""
    most = dict.fromkeys(("n", "beams"), state.settings.max_candidates)
    most |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), state.settings.max_tokens)
    fields = _fields(Decoding)
    for name, field in fields.items():
        del field["default"]
        field["description"] += f" Stored: {getattr(served.model.spec.decoding, name)}." if served else ""
        field |= {"maximum": most[name]} if name in most else {}
    return fields


def _example(served: Served) -> Schema:
    def cell(schema: Schema) -> Any:
        return next(iter(schema.get("examples", ())), 1 if "number" in schema.get("type", ()) else "")

    return {"model": served.name, "inputs": {name: cell(schema) for name, schema in served.schemas.items()}}


def _body(state: ServerState, scoring: bool) -> Schema:
    as_json, as_form, examples = [], [], {}
    for served in state.models.values():
        rest = {"text": STRING, "texts": STRINGS} if scoring else _fields(Answering) | _decoding(state, served)
        name = {"model": {"type": "string", "enum": [served.name]}}
        needed = [column.name for column in served.model.spec.columns if not column.optional]
        inputs = {"inputs": _object(served.schemas, *needed, additionalProperties=False)}
        as_json.append(_object(name | inputs | rest, "model", "inputs", title=served.name, additionalProperties=False))
        parts = {
            PREFIX + column: FILE if served.media(column) else schema | STRING if "examples" in schema else STRING
            for column, schema in served.schemas.items()
        }
        as_form.append(_object(name | parts | rest, "model", *(PREFIX + own for own in needed), title=served.name))
        examples[served.name] = {"value": _example(served) | ({"text": ""} if scoring else {})}
    json_schema, form_schema = (own[0] if len(own) == 1 else {"oneOf": own} for own in (as_json, as_form))
    content = {"application/json": {"schema": json_schema, "examples": examples}}
    return {"required": True, "content": content | {"multipart/form-data": {"schema": form_schema}}}


def _openai_body(state: ServerState, kind: type[Settings]) -> Schema:
    schema = kind.model_json_schema()
    schema["properties"] |= _decoding(state) | {"model": {"type": "string", "enum": list(state.models)}}
    return {"required": True, "content": {"application/json": {"schema": schema}}}


def describe(spec: Schema, state: ServerState) -> None:
    """Adds what FastAPI cannot see, since the routes read their own bodies."""
    texts = {"type": "array", "items": _object(TEXT, "text", "logprob", "finish_reason")}
    written = _object(TEXT | {"candidates": texts, "warnings": STRINGS}, "text", "logprob", "finish_reason")
    choices = _object({"choices": {"type": "array"}, "usage": {"type": "object"}}, "choices", "usage")
    error = _object({"error": _object({"message": STRING, "type": STRING, "code": STRING}, "message")}, "error")
    posts = {
        "/v1/generate": (_body(state, scoring=False), written),
        "/v1/score": (_body(state, scoring=True), _object(TEXT | {"scores": texts, "warnings": STRINGS})),
        "/v1/completions": (_openai_body(state, Completion), choices),
        "/v1/chat/completions": (_openai_body(state, Chat), choices),
    }

    def refusals(statuses: dict[str, str]) -> Schema:
        content = {"application/json": {"schema": error}}
        return {status: {"description": why, "content": content} for status, why in statuses.items()}

    for path, (body, result) in posts.items():
        content: Schema = {"application/json": {"schema": result}}
        content |= {} if "score" in path else {"text/event-stream": {}}
        invalid = {"400" if path in OPENAI else "422": "The request has a mistake, or is over a limit."}
        responses = {"200": {"description": "The answer.", "content": content}} | refusals(REFUSALS | invalid)
        spec["paths"][path]["post"] |= {"requestBody": body, "responses": responses}
    spec["paths"]["/v1/models/{name}"]["get"]["responses"] |= refusals({"404": REFUSALS["404"]})
    if state.settings.api_key:
        spec.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for operation in (own for path, item in spec["paths"].items() if path not in OPEN for own in item.values()):
            operation["security"] = [{"key": []}]
            operation["responses"] |= refusals({"401": REFUSALS["401"]})
