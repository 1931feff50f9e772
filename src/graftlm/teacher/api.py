"""A teacher that is a chat model behind an OpenAI-compatible API."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

from graftlm.core.cells import digest_of
from graftlm.core.chat_api import IN_FLIGHT, PROBE, RETRIES, ChatClient, Conversation, Unanswered
from graftlm.core.errors import ResourceError, SettingError
from graftlm.core.messages import warn
from graftlm.teacher.base import TEMPERATURE

TIMEOUT_SECONDS = 300.0  # A server on a CPU may need minutes. A limited rate is waited out for as long.
PAUSE_SECONDS = 20.0  # For a server that limits the rate, and does not say how long to wait.
REASONING_TOKENS = 4096  # Servers count reasoning towards the limit, so a model that reasons gets this many more.
WHOLE, CUT = ("stop", "eos", "eos_token", "stop_sequence"), ("length", "model_length", "content_filter", "tool_calls")


class Answer(NamedTuple):
    text: str | None
    needs_room: bool  # The model reasoned, and reached the limit.


def read_answer(body: bytes, limit: int) -> Answer | None:
    """Returns None if the body is truncated or no chat completion, or if the server gave up."""
    try:
        found = json.loads(body)
        choice, usage = found["choices"][0], found.get("usage") or {}
        message, finish = choice["message"], choice["finish_reason"]
        if isinstance(content := message.get("content") or "", list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        thoughts, _, text = content.encode().decode().rpartition("</think>")  # A lone surrogate raises.
        reasons = thoughts or "<think>" in text or message.get("reasoning_content") or message.get("reasoning")
        reasons = reasons or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        is_long = finish == "length" or usage.get("completion_tokens") == limit  # Some servers call that a stop too.
        is_whole = finish in WHOLE and not (is_long or message.get("refusal") or "<think>" in text)
    except (ValueError, LookupError, TypeError, AttributeError):  # The body may have any shape.
        return None
    answer = Answer((text.strip() or None) if is_whole else None, is_long and bool(reasons))
    return answer if finish in (*WHOLE, *CUT) else None


class ApiTeacher:
    def __init__(self, model: str, url: str, key: str) -> None:
        self.client = ChatClient("teacher", model, url, key, TIMEOUT_SECONDS)
        self.identity = f"api:{model}@{digest_of(str(self.client.url).rstrip('/').encode())}"
        self._answered_at: float | None = None
        self._in_flight, self._room = 1, 0  # The first request goes alone, in case the key or the address is wrong.
        self._warn_once = cache(warn)

    def write(
        self, conversations: Sequence[Conversation], max_tokens: int, attempt: int
    ) -> Iterator[tuple[int, str | None]]:
        work = partial(self._write, max_tokens=max_tokens, attempt=attempt)
        with closing(self.client.each(work, conversations, lambda: self._in_flight)) as answers:
            for index, answer in answers:  # Only the caller's thread knows where warnings go.
                if isinstance(answer, Answer):
                    yield index, answer.text
                else:
                    fix = "They may be too long for its context: see the server's log."
                    self._warn_once(f"Some rows get no text from the teacher, because it {answer}. {fix}")
                if self._room:
                    self._warn_once(f"The teacher reasons, which may add {self._room:,} tokens to each answer.")

    def _write(self, conversation: Conversation, max_tokens: int, attempt: int) -> Answer | Unanswered:
        """A failure is the row's own if the server answers a trifle, and otherwise it ends the run."""
        try:
            try:
                answer = self._ask(conversation, max_tokens + (room := self._room), attempt)
                if answer.needs_room and not room:
                    self._room = REASONING_TOKENS
                    return self._ask(conversation, max_tokens + REASONING_TOKENS, attempt)
                return answer
            except Unanswered as failure:
                if failure.status in (None, 429):
                    raise
                self._ask(PROBE, max_tokens + self._room, attempt)
                return failure
        except Unanswered as failure:
            fault, later = f"The teacher's server {failure}.", "Then run this again: the answers so far are kept."
            if failure.is_refusal:
                raise SettingError(fault, f"Check the name in --teacher, and your account. {later}") from None
            fix = "Wait, or raise your quota." if failure.status == 429 else "Check --teacher-url and the server."
            raise ResourceError(fault, f"{fix} {later}") from None

    def _ask(self, conversation: Conversation, limit: int, attempt: int) -> Answer:
        # Some servers ignore max_completion_tokens in silence, while those that refuse max_tokens say so. Some refuse
        # a seed, and OpenAI's reasoning models refuse a temperature.
        older, newer = {"max_tokens": limit}, {"max_completion_tokens": limit}
        sampling, seed = {"temperature": TEMPERATURE if attempt else 0}, {"seed": attempt}
        options: list[dict[str, Any]] = [older | sampling | seed, older | sampling, newer | sampling | seed, newer]
        began, broken = time.monotonic(), 0
        while broken <= RETRIES:
            sent = time.monotonic()
            try:
                answer = read_answer(self.client.ask(conversation, options), limit)
            except Unanswered as failure:
                # Requests compete for a limited rate, so one may lose often. It waits while others get answers.
                pause = max(float(after), 1) if (after := failure.retry_after).isdecimal() else PAUSE_SECONDS
                last = self._answered_at
                if failure.status != 429 or not last or time.monotonic() + pause > max(began, last) + TIMEOUT_SECONDS:
                    raise
                time.sleep(pause)
                continue
            if answer:
                self._answered_at = time.monotonic()
                if self._in_flight == 1 and conversation is not PROBE:
                    # A server may work on one request at a time, and those that wait there must not time out.
                    fitting = TIMEOUT_SECONDS / 2 / max(self._answered_at - sent, 1e-3)
                    self._in_flight = min(max(int(fitting), 1), IN_FLIGHT)
                return answer
            broken += 1
        raise Unanswered(200)
