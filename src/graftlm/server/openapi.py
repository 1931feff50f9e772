"""The shapes of requests and responses, from which pydantic and FastAPI make the OpenAPI description."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, create_model

from graftlm.config.base import Settings
from graftlm.config.judging import Judging
from graftlm.config.rules import JsonSchema, naming_a_field_schema
from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding
from graftlm.core.result import FinishReason, Problem, Verdict
from graftlm.server.context import ServerState
from graftlm.server.validation import PREFIX

# A request may set these. It can name no judge and no URL, or it could send a row, and the server's key, anywhere.
REQUEST_SETTINGS = Decoding.model_fields | {"threshold": Judging.model_fields["threshold"]}

ERRORS = {
    400: "The request has a mistake, or is over a limit.",
    401: "The API key is missing or wrong.",
    403: "It is for another host or from another site's page, and the server has no key.",
    404: "There is no such model.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    422: "The request has a mistake, or is over a limit.",
    429: "The queue is full.",
    503: "The server is shutting down.",
}


class GenerateOptions(Settings):
    stream: bool = False
    """Send the text in pieces, as server-sent events."""
    logprobs: bool = False
    """Add each token and its log-probability."""
    only_missing: bool = False
    """Of several targets, keep those that the inputs have, and write the others to agree with them."""


class ScoreOptions(Settings):  # The route takes exactly one of the two, so neither lists a default.
    text: str = Field(default_factory=str)
    texts: list[str] = Field(default_factory=list)


class Candidate(BaseModel):
    text: str
    logprob: float
    finish_reason: FinishReason
    tokens: list[str] = []
    token_logprobs: list[float] = []
    fields: dict[str, Any] = {}
    probabilities: dict[str, float] = {}
    unsupported: list[str] = []
    verdict: Verdict | None = None
    score: float | None = None
    problems: list[Problem] = []
    pass_means: str | None = None


TextResponse = create_model("Text", __base__=Candidate, candidates=(list[Candidate], []), warnings=(list[str], []))
ScoresResponse = create_model("Scores", scores=(list[Candidate], ...), warnings=(list[str], []))
OpenAIResponse = create_model("Choices", choices=(list, ...), usage=(dict, ...))
Error = create_model("Error", message=(str, ...), type=(str, ...), code=(str, ...))
ErrorResponse = create_model("ErrorResponse", error=(Error, ...))


def error_docs(*statuses: int) -> dict[Any, Any]:
    """Returns a route's `responses` for these errors."""
    return {status: {"model": ErrorResponse, "description": ERRORS[status]} for status in statuses}


def post_docs(response: Any, invalid: int, streams: bool) -> dict[Any, Any]:
    """Returns the `responses` of a POST route, which answers a mistake with the status `invalid`."""
    success = {"model": response, "description": "The answer.", "content": {"text/event-stream": {}} if streams else {}}
    return {200: success} | error_docs(invalid, 401, 403, 404, 408, 413, 429, 503)


@naming_a_field_schema()
def add_request_bodies(spec: JsonSchema, state: ServerState, openai_requests: Mapping[str, type[Settings]]) -> None:
    """Adds the bodies that the routes read themselves. `openapi_extra` would drop a column named like `_sample`."""
    bodies = {"/v1/generate": _content(state, GenerateOptions), "/v1/score": _content(state, ScoreOptions)}
    for path, request in openai_requests.items():
        fields = _decoding_fields(state.settings)
        fields = {key: fields[key] for key in fields if key not in request.model_fields}  # A completion has a prompt.
        fields["model"] = Literal[*state.models] if state.models else str, Field(default_factory=str)
        schema = _schema(request.__name__, request, fields)
        bodies[path] = {"application/json": {"schema": schema}}
    for path, content in bodies.items():
        spec["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}


def _schema(name: str, base: type[Settings], fields: dict[str, Any]) -> JsonSchema:
    config = {"use_attribute_docstrings": False}  # The class has no source, which pydantic would seek in every module.
    return create_model(name, __base__=base, __cls_kwargs__=config, **fields).model_json_schema()


def _decoding_fields(settings: Serving, stored: Decoding | None = None) -> dict[str, Any]:
    """Returns the decoding settings as fields, with the server's limits."""
    limits = dict.fromkeys(("n", "beams"), settings.max_candidates)
    limits |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), settings.max_tokens)
    fields = {}
    for name, field in REQUEST_SETTINGS.items():
        is_stored = hasattr(stored, name) and name != "prompt"
        description = f"{field.description} Stored: {getattr(stored, name)}." if is_stored else field.description
        # A factory is not listed as a default. A form would send a default, in place of the model's stored value.
        described = Field(default_factory=str, description=description)
        fields[name] = Annotated[field.rebuild_annotation(), Field(le=limits.get(name))], described
    return fields


def _content(state: ServerState, options: type[Settings]) -> JsonSchema:
    """Returns the JSON and the form body of one of graftlm's routes, with a schema and an example for each model."""
    json_schemas, form_schemas, examples = [], [], {}
    for name, served in state.models.items():
        fields = _decoding_fields(state.settings, served.model.spec.decoding) if options is GenerateOptions else {}
        fields["model"] = Literal[name], ...
        schema = _schema(name, options, fields)
        # The cells' schemas are added as the encoders give them, since pydantic raises on one that has its own `$defs`.
        required = [column.name for column in served.model.spec.columns if not column.optional]
        inputs = {"type": "object", "properties": served.schemas, "required": required, "additionalProperties": False}
        json_schemas.append(_with_inputs(schema, {"inputs": inputs}, ["inputs"]))
        parts = {PREFIX + column: _form_field(cell) for column, cell in served.schemas.items()}
        form = _with_inputs(schema, parts, [PREFIX + column for column in required])
        form_schemas.append(form | {"additionalProperties": True})  # An input's name also works without the prefix.
        example = {"model": name, "inputs": {column: _example(cell) for column, cell in served.schemas.items()}}
        examples[name] = {"value": example | ({"text": ""} if options is ScoreOptions else {})}
    if not state.models:
        return {"application/json": {"schema": {"type": "object"}}}
    as_json, as_form = (each[0] if len(each) == 1 else {"oneOf": each} for each in (json_schemas, form_schemas))
    return {"application/json": {"schema": as_json, "examples": examples}, "multipart/form-data": {"schema": as_form}}


def _with_inputs(schema: JsonSchema, inputs: JsonSchema, required: list[str]) -> JsonSchema:
    options = dict(schema["properties"])
    return schema | {"properties": {"model": options.pop("model")} | inputs | options, "required": ["model", *required]}


def _form_field(cell: JsonSchema) -> JsonSchema:
    if cell.get("contentMediaType"):
        return {"type": "string", "format": "binary"}
    return (cell if "examples" in cell else {}) | {"type": "string"}


def _example(cell: JsonSchema) -> Any:
    return next(iter(cell.get("examples", ())), 1 if "number" in cell.get("type", ()) else "")
