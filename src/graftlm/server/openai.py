"""OpenAI's completions and chat routes: what their requests hold, and how their answers look."""

import codecs
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from graftlm.config.base import Settings
from graftlm.core.errors import SettingError
from graftlm.core.result import Result, verdict_json
from graftlm.engine.score import top_logprobs
from graftlm.search.constraints.scopes import is_of_record
from graftlm.server.async_engine import AsyncRequest
from graftlm.server.context import RequestContext, ServerState
from graftlm.server.openapi import REQUEST_SETTINGS, OpenAIResponse, post_docs
from graftlm.server.prompts import ParsedPrompt
from graftlm.server.responses import event_stream, json_response
from graftlm.server.validation import check_count, read_json
from graftlm.tables.schema.fields import Field as Target
from graftlm.tables.table import match_column

# These keys have no bearing on the text, and are ignored.
UNUSED = {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"}
UNUSED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "reasoning_effort", "verbosity"}
# These keys are not supported, and are accepted only with a value that has no effect.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
Limit = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0, le=20)]


class Token(NamedTuple):
    text: str
    logprob: float
    data: bytes  # It may be part of a character, which `text` cannot show.

    def stripped(self) -> "Token":
        return Token(self.text.lstrip(), self.logprob, self.data.lstrip())


Logprobs = list[Token]


class OpenAIRequest(Settings):
    """The keys that both routes have, apart from the decoding settings."""

    model: str | None = None
    inputs: dict[str, Any] = {}
    """Cells by column, as for /v1/generate. They are taken as they are."""
    max_tokens: Limit | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] = {}
    response_format: dict[str, Any] = {"type": "text"}
    """With the type json_object or json_schema, the text is JSON. Several targets are the keys of one object."""

    def wanted_schema(self) -> dict[str, Any] | None:
        kind, described = self.response_format.get("type"), self.response_format.get("json_schema")
        if kind in ("text", "json_object"):
            return None if kind == "text" else {"type": "object"}
        if kind != "json_schema" or not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
            fix = 'It needs the type text or json_object, or json_schema with a "schema" in it.'
            raise SettingError("This response_format is not supported.", fix)
        return described["schema"] or {"description": "Any JSON."}


class CompletionRequest(OpenAIRequest):
    prompt: str | Annotated[list[str], Field(min_length=1)] = ""
    logprobs: Count | None = None

    names: ClassVar = ("cmpl", "text_completion", "text_completion")  # The id's prefix, an answer's and a chunk's type.

    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    def top_count(self) -> int | None:
        """Returns how many of the likeliest tokens to list at each position, or None for no log-probabilities."""
        return self.logprobs

    def format_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def format_logprobs(self, tokens: Logprobs, tops: list[Logprobs]) -> dict[str, Any]:
        """A token that starts within a character has that character's offset."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pairs = zip(tokens, tops, strict=False)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{each.text: each.logprob for each in (*top, token)} for token, top in pairs],
            "text_offset": list(accumulate((len(decoder.decode(token.data)) for token in tokens), initial=0))[:-1],
        }


class ChatRequest(OpenAIRequest):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    names: ClassVar = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    @model_validator(mode="after")
    def _top_needs_logprobs(self) -> Self:
        return self.only_with(self.logprobs, "logprobs", "top_logprobs")

    def prompts(self) -> list[Any]:
        return [self.messages]

    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def format_text(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}} if self.stream else {"message": {"role": "assistant", "content": text}}

    def format_logprobs(self, tokens: Logprobs, tops: list[Logprobs]) -> dict[str, Any]:
        def entry(token: Token) -> dict[str, Any]:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

        pairs = zip(tokens, tops, strict=False)
        return {"content": [entry(token) | {"top_logprobs": list(map(entry, top))} for token, top in pairs]}


Body = CompletionRequest | ChatRequest
OPENAI_REQUESTS: dict[str, type[Body]] = {"/v1/completions": CompletionRequest, "/v1/chat/completions": ChatRequest}


def _parse_body(kind: type[Body], values: dict[str, Any]) -> tuple[Body, dict[str, Any]]:
    """Returns the request, and its decoding settings under graftlm's names."""
    no_effect = (("stop", ""), ("best_of", values.get("n")))
    values = {key: value for key, value in values.items() if value is not None and key not in UNUSED}
    values = {key: value for key, value in values.items() if (key, value) not in no_effect}
    if values.get("top_p") == 0:  # This leaves only the likeliest token, which is greedy search.
        values |= {"top_p": 1, "temperature": 0}
    for key, neutral in NEUTRAL.items():
        if values.pop(key, neutral[0]) not in neutral:
            advice = " repetition_penalty is the nearest." if key.endswith("_penalty") else ""
            raise SettingError(f"{key} is not supported.", f"Leave it out.{advice}")
    decoding = {key: values.pop(key) for key in REQUEST_SETTINGS if key in values and key not in kind.model_fields}
    if isinstance(values.get("prompt"), list) and not all(isinstance(item, str) for item in values["prompt"]):
        raise SettingError("A prompt cannot be token ids.", "Give it as text.")
    body = kind.parse(values)
    if (limit := values.get("max_completion_tokens", body.max_tokens)) is not None:
        decoding["max_new_tokens"] = limit
    if isinstance(decoding.get("seed"), int):
        decoding["seed"] %= 2**63
    return body, decoding


def _with_format(
    overrides: dict[str, Any], schema: dict[str, Any] | None, targets: list[Target]
) -> tuple[dict[str, Any], dict[str, str] | None]:
    """Returns the settings for a response_format. If the answer is an object of targets, it also has each key's."""
    if schema is None:
        return overrides, None
    if "schema" in overrides:
        raise SettingError("The request has two schemas.", "Give either response_format or schema.")
    names = [target.name for target in targets]
    if is_of_record(schema, targets):
        return overrides | {"schema": schema}, {key: match_column(key, names) or key for key in schema["properties"]}
    if len(targets) == 1 and targets[0].kind not in ("label", "number"):
        return overrides | {"schema": schema}, None
    if schema != {"type": "object"}:
        raise SettingError(f"The schema's properties must be among the model's targets: {', '.join(names)}.")
    return overrides, {name: name for name in names}


@dataclass
class Reply:
    """Makes the answer to one request, whole or as a stream of chunks."""

    context: RequestContext
    body: Body
    generations: list[AsyncRequest]  # One for each prompt.
    keys: dict[str, str] | None = None  # If the answer is an object of targets: the target of each key.
    completion_tokens: int = 0

    def head(self) -> dict[str, Any]:
        prefix, whole, chunk = self.body.names
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": chunk if self.body.stream else whole}
        return head | {"created": int(time.time()), "model": self.context.served.name} | self.context.warnings_json()

    def usage(self) -> dict[str, int]:
        usage = {"prompt_tokens": self.context.prompt_tokens, "completion_tokens": self.completion_tokens}
        return usage | {"total_tokens": sum(usage.values())}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        counts = self.body.stream_options.get("include_usage")
        head = self.head() | ({"usage": None} if counts else {})
        async for choice in self.choices():
            yield head | {"choices": [choice]}
        if counts:
            yield head | {"choices": [], "usage": self.usage()}

    async def choices(self) -> AsyncIterator[dict[str, Any]]:
        begun = set()
        for place, generation in enumerate(self.generations):
            async for delta in self.context.deltas(generation):
                index = place * generation.settings.n + delta.index
                piece = delta.pieces.get(self.context.model.spec.target)
                text = piece if self.keys is None else delta.result and self._as_object(delta.result)
                if not (text or delta.result):
                    continue
                if self.body.stream and isinstance(self.body, ChatRequest) and index not in begun:
                    # OpenAI's client counts the log-probabilities of a choice's first chunk twice.
                    role = {"role": "assistant", "content": ""}
                    yield {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
                    begun.add(index)
                choice = {"index": index, **self.body.format_text(text or "")}
                if (result := delta.result) is None:
                    yield choice | {"logprobs": None, "finish_reason": None}
                    continue
                self.completion_tokens += len(result.tokens)
                if result.fields is not None:
                    choice |= {"fields": result.fields, "probabilities": result.probabilities}
                choice |= verdict_json(result)
                logprobs = await self._logprobs(generation, result)
                yield choice | {"logprobs": logprobs, "finish_reason": result.finish_reason}

    def _as_object(self, result: Result) -> str:
        values = {key: (result.fields or {})[name] for key, name in (self.keys or {}).items()}
        return json.dumps(values, ensure_ascii=False)

    async def _logprobs(self, generation: AsyncRequest, result: Result) -> dict[str, Any] | None:
        if (count := self.body.top_count()) is None:
            return None
        ids, decode = result._ids, self.context.model.template.text
        chosen = list(zip(ids, result.token_logprobs, strict=True))
        while result.finish_reason == "stop" and chosen and decode(ids[: len(chosen) - 1]).startswith(result.text):
            chosen.pop()  # It is the end token, or part of a stop string.
        others = await self.context.call(top_logprobs, generation.read, ids, count) if count else [[] for _ in chosen]
        tokens, *tops = await self.context.state.in_thread(lambda: list(map(self._tokens, [chosen, *others])))
        if tokens:  # The text has lost its first space, and the tokens should join to the text.
            tokens[0], tops[0] = tokens[0].stripped(), [token.stripped() for token in tops[0]]
        return self.body.format_logprobs(tokens, tops)

    def _tokens(self, scored: list[tuple[int, float]]) -> Logprobs:
        model = self.context.model
        texts = model.template.tokenizer.token_texts([token for token, _ in scored])
        return [
            Token(text, logprob, model.part_maker.vocabulary[token] if "\ufffd" in text else text.encode())
            for text, (token, logprob) in zip(texts, scored, strict=True)
        ]


def openai_routes(state: ServerState) -> APIRouter:
    router = APIRouter(responses=post_docs(OpenAIResponse, 400, streams=True))

    async def reply_to(request: Request, kind: type[Body]) -> Response:
        body, overrides = _parse_body(kind, await state.in_thread(read_json, await request.body(), state.settings))
        context = RequestContext(state, request, state.models.named(body.model))
        overrides, keys = _with_format(overrides, body.wanted_schema(), context.model.spec.fields)
        decoding, prompts = await context.decoding(overrides), body.prompts()
        if len(prompts) > 1:
            check_count(len(prompts) * decoding.n, state.settings)
        rows = []
        for prompt in prompts:
            parsed = await state.in_thread(ParsedPrompt, context.served, prompt, body.inputs, state.settings)
            context.warnings += parsed.warnings
            rows.append(await context.parse_row(parsed.cells, decoding))
        reply = Reply(context, body, context.generate(rows, decoding, body.stream), keys)
        if body.stream:
            await reply.generations[0].started()
            return event_stream(reply.chunks())
        choices = [choice async for choice in reply.choices()]
        return json_response(reply.head() | {"choices": choices, "usage": reply.usage()})

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        """OpenAI's completions. The prompt is the model's one input, lines of `name: value`, or a JSON object."""
        return await reply_to(request, CompletionRequest)

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        """OpenAI's chat. The last message is read as a prompt is, and its pictures and sounds fill their columns."""
        return await reply_to(request, ChatRequest)

    return router
