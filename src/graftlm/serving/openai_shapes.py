"""What OpenAI's requests hold, and how each route spells its answer."""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from graftlm.config.base import Settings
from graftlm.config.decoding import Decoding
from graftlm.core.errors import GraftError
from graftlm.serving.messages import Cells

# These say nothing about the text.
UNUSED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# These are taken only with a value that asks for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
Likeliest = list[list[tuple[str, float]]]
Limit = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0, le=20)]


class Asked(Settings):
    """A request without its decoding settings. Each subclass knows how its route spells an answer."""

    model: str | None = None
    inputs: dict[str, Any] = {}
    """Cells by column, as for /v1/generate. They are taken as they are."""
    max_tokens: Limit | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] = {}

    names: ClassVar[tuple[str, str, str]]  # of ids, answers and chunks

    def row_count(self) -> int:
        return 1

    def rows(self, new: Callable[[], Cells]) -> list[Cells]:
        raise NotImplementedError

    def rivals(self) -> int | None:
        """How many of the likeliest tokens to list at each place, or None for no log-probabilities."""
        raise NotImplementedError

    def spell_text(self, text: str, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def spell_logprobs(self, tokens: list[tuple[str, float]], rivals: Likeliest) -> dict[str, Any]:
        raise NotImplementedError


class Completion(Asked):
    prompt: str | Annotated[list[str], Field(min_length=1)] = ""
    logprobs: Count | None = None

    names: ClassVar = ("cmpl", "text_completion", "text_completion")

    def row_count(self) -> int:
        return 1 if isinstance(self.prompt, str) else len(self.prompt)

    def rows(self, new: Callable[[], Cells]) -> list[Cells]:
        return [new().prompt(text) for text in ([self.prompt] if isinstance(self.prompt, str) else self.prompt)]

    def rivals(self) -> int | None:
        return self.logprobs

    def spell_text(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    def spell_logprobs(self, tokens: list[tuple[str, float]], rivals: Likeliest) -> dict[str, Any]:
        return {
            "tokens": [token for token, _ in tokens],
            "token_logprobs": [logprob for _, logprob in tokens],
            "top_logprobs": [dict([*own, token]) for token, own in zip(tokens, rivals, strict=False)],
            "text_offset": list(accumulate((len(token) for token, _ in tokens), initial=0))[:-1],
        }


class Chat(Asked):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    names: ClassVar = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def rows(self, new: Callable[[], Cells]) -> list[Cells]:
        return [new().messages(self.messages)]

    @model_validator(mode="after")
    def _rivals_need_logprobs(self) -> Self:
        return self.only_with(self.logprobs, "logprobs", "top_logprobs")

    def rivals(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def spell_text(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta" if self.stream else "message": ({"role": "assistant"} if first else {}) | {"content": text}}

    def spell_logprobs(self, tokens: list[tuple[str, float]], rivals: Likeliest) -> dict[str, Any]:
        def entry(token: str, logprob: float) -> dict[str, Any]:
            return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}

        pairs = zip(tokens, rivals, strict=False)
        return {"content": [entry(*token) | {"top_logprobs": [entry(*r) for r in own]} for token, own in pairs]}


def read_asked(kind: type[Asked], body: dict[str, Any]) -> tuple[Asked, dict[str, Any]]:
    """The request and its decoding settings, under graftlm's names."""
    given = {key: value for key, value in body.items() if value is not None and key not in UNUSED}
    idle = (("stop", ""), ("best_of", given.get("n")))
    given = {key: value for key, value in given.items() if (key, value) not in idle}
    if given.get("top_p") == 0:  # which leaves only the likeliest token
        given |= {"top_p": 1, "temperature": 0}
    for key, neutral in NEUTRAL.items():
        if given.pop(key, neutral[0]) not in neutral:
            advice = " repetition_penalty is the nearest." if key.endswith("_penalty") else ""
            raise GraftError(f"{key} is not supported. Leave it out.{advice}")
    decoding = {key: given.pop(key) for key in Decoding.model_fields if key in given}
    if isinstance(given.get("prompt"), list) and not all(isinstance(own, str) for own in given["prompt"]):
        raise GraftError("Give the prompt as text, not as token ids.")
    asked = kind.parse(given)
    if (limit := given.get("max_completion_tokens", asked.max_tokens)) is not None:
        decoding["max_new_tokens"] = limit
    if isinstance(decoding.get("seed"), int):
        decoding["seed"] %= 2**63
    return asked, decoding
