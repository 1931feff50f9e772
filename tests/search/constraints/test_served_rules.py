"""Rules and several targets in the server."""

import asyncio
import datetime
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field, create_model
from records import APPLE, PLUM
from servers import generate, paused, refusal, serving, wait_until

from graftlm.engine.runners.native.kernel import Kernel
from graftlm.search.constraints.attempts import Attempts
from graftlm.server.async_engine import AsyncRequest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(made):
    with serving(made("prose"), made("fruit")) as client:
        yield client


@pytest.fixture
def chat(client):
    official = openai.OpenAI(base_url=f"{client.address}/v1", api_key="none", http_client=client, max_retries=0)
    return official.chat.completions


def test_fields_come_whole_and_in_pieces(client):
    answer = generate(client, "fruit", {"key": "one"})
    assert (answer["text"], answer["fields"], list(answer["probabilities"])) == ("red", APPLE, ["colour"])
    events = generate(client, "fruit", {"key": "one"}, stream=True)
    assert "".join(event["text"] for event in events) == "red" and events[-1]["fields"] == APPLE
    assert "".join(event["pieces"].get("text", "") for event in events) == APPLE["text"]
    assert generate(client, "fruit", {"key": "one", "price": "7"}, only_missing=True)["fields"]["price"] == 7
    assert client.get("/v1/models/fruit").json()["targets"]["colour"]["values"] == ["dark blue", "red"]


def test_requests_with_different_rules_share_a_step(client, monkeypatch):
    rules = [
        {"max_chars": 20},
        {"pattern": "The [a-z]{3}"},
        {"ban": "cheap"},
        {},
        {"require": "{brand}", "max_new_tokens": 80},
    ]
    row = {"name": "cat", "brand": "Acme"}
    alone, shared, step = [generate(client, "prose", row, **each)["text"] for each in rules], [], Kernel.step
    monkeypatch.setattr(
        Kernel, "step", lambda self, caches, *rest: shared.append(len(set(caches))) or step(self, caches, *rest)
    )
    with ThreadPoolExecutor(len(rules)) as pool:
        with paused(client):
            answers = [pool.submit(generate, client, "prose", row, **each) for each in rules]
            wait_until(lambda: len(client.state.engine._new) == len(rules))
        assert [answer.result()["text"] for answer in answers] == alone
    assert shared[0] == len(rules) and alone[:2] == ["The cat is small.", "The cat"] and "Acme" in alone[4]


def test_a_stream_under_rules_takes_nothing_back(client):
    for settings in ({"max_chars": 20}, {"max_chars": 2}, {"max_chars": 20, "n": 2, "temperature": 0.5, "seed": 0}):
        events, whole = (
            generate(client, "prose", {"name": "cat"}, stream=stream, **settings) for stream in (True, False)
        )
        assert "".join(event["text"] for event in events if not event["index"]) == whole["text"]
        assert events[-1].get("verdict") == ("review" if settings["max_chars"] == 2 else None)


def test_a_stream_never_shows_an_attempt_that_is_then_mended(client, monkeypatch):
    after = Attempts.after
    # The engine's thread lingers over the first attempt, while the route still has news of earlier steps to read.
    monkeypatch.setattr(Attempts, "after", lambda *args: time.sleep(0.3) or after(*args))
    monkeypatch.setattr(AsyncRequest, "news", lambda request: asyncio.sleep(0.001))
    events, whole = (generate(client, "prose", {"name": "cat"}, stream=each, max_chars=20) for each in (True, False))
    assert "".join(event["text"] for event in events) == whole["text"] == "The cat is small."


def test_a_slow_pattern_stalls_no_other_request(client):
    body = {"model": "prose", "inputs": {"name": "cat"}}
    with ThreadPoolExecutor(6) as pool:
        slow = [
            pool.submit(client.post, "/v1/generate", json=body | {"pattern": f"((a{{1000}}){{1000}}){{100{n}}}"})
            for n in range(5)
        ]
        assert generate(client, "prose", {"name": "cat"}, max_chars=20)["text"] and not all(
            each.done() for each in slow
        )
        assert all(refusal(each.result())[0] == 422 and "too slow" in refusal(each.result())[1] for each in slow)


def test_the_server_opens_no_schema_file(client, tmp_path):
    (tmp_path / "s.json").write_text('{"type": "null"}')
    response = client.post(
        "/v1/generate", json={"model": "prose", "inputs": {"name": "cat"}, "schema": str(tmp_path / "s.json")}
    )
    assert refusal(response)[0] == 422 and "Schema itself" in refusal(response)[1]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=4)


class Fruit(BaseModel):
    colour: Literal["dark blue", "green"]
    price: float | None
    tags: list[str]
    text: str = Field(max_length=30)


def test_the_official_client_parses(chat):
    def parsed(model, content, form):
        return (
            chat.parse(model=model, messages=[{"role": "user", "content": content}], response_format=form)
            .choices[0]
            .message.parsed
        )

    assert isinstance(parsed("prose", "cat", Pet), Pet)
    assert parsed("fruit", "two", Fruit) == Fruit(**PLUM)
    with pytest.raises(openai.BadRequestError, match="among the model's targets"):
        parsed("fruit", "two", Pet)
    with pytest.raises(openai.BadRequestError, match="'format' cannot be enforced"):
        parsed("fruit", "two", create_model("Dated", text=(datetime.date, ...)))


def test_json_object_is_the_object_of_the_fields(chat):
    asked = {
        "model": "fruit",
        "messages": [{"role": "user", "content": "one"}],
        "response_format": {"type": "json_object"},
    }
    assert json.loads(chat.create(**asked).choices[0].message.content) == APPLE
    assert json.loads("".join(chunk.choices[0].delta.content for chunk in chat.create(**asked, stream=True))) == APPLE
