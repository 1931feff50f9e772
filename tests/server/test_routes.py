"""/v1/generate and /v1/score give what the Python API does."""

import io
import json
import socket

import numpy as np
import pytest
from media_samples import image_bytes, noise
from PIL import Image
from servers import BRIEF, ODD, PHOTO, SHOP, SOUND, encoded, generate, refusal, serving
from support import train

import graftlm
from graftlm.encoders.base import encoders


@pytest.fixture(scope="module")
def shop(folders):
    return graftlm.load(folders["shop"])


def same(answer, result):
    assert (answer["text"], answer["finish_reason"]) == (result.text, result.finish_reason)
    assert answer["logprob"] == pytest.approx(result.logprob, abs=1e-4)


def test_the_answer_is_the_commands(client, folders, cli):
    assert client.get("/health").json() == {"status": "ok"}
    printed = json.loads(cli("generate", folders["signs"], "word=a", "--json")[1])
    assert generate(client, "signs", {"word": "a"}) == printed
    assert printed["text"] == "猫🙂é"


@pytest.mark.parametrize(
    "settings",
    [{}, {"beams": 3, "n": 2}, {"temperature": 1, "seed": 3, "n": 3}, {"guidance": 2}, {"beams": 2, "stop": "a"}],
)
def test_settings_and_streams_agree_with_python(client, shop, settings):
    wanted = shop.generate(SHOP, **settings).candidates
    answer = generate(client, "shop", SHOP, logprobs=True, **settings)
    events = generate(client, "shop", SHOP, stream=True, **settings)
    for index, (candidate, result) in enumerate(zip(answer.get("candidates", [answer]), wanted, strict=True)):
        same(candidate, result)
        assert candidate["tokens"] == result.tokens
        pieces = [event for event in events if event["index"] == index]
        same(pieces[-1] | {"text": "".join(piece["text"] for piece in pieces)}, result)
        assert not any("finish_reason" in piece for piece in pieces[:-1])


def test_files_come_in_base64_as_uris_or_as_uploads(client, shop, cache):
    other = image_bytes(noise(2))
    array = io.BytesIO()
    np.save(array, SHOP["place"])
    answers = [
        generate(
            client, "shop", SHOP | {"photo": [encoded(PHOTO), encoded(other, "image/png")], "sound": encoded(SOUND)}
        )
    ]
    files = [("photo", PHOTO), ("photo", other), ("inputs.sound", SOUND)]
    fields = {"model": "shop", "size": "S", "inputs.price": "59.90", "inputs": '{"note": "one two"}', "beams": "1"}
    answers.append(client.post("/v1/generate", data=fields | {"place": "1, 2"}, files=files).json())
    answers.append(client.post("/v1/generate", data=fields, files=[*files, ("place", array.getvalue())]).json())
    assert not cache.exists()
    for answer in answers:
        same(answer, shop.generate(SHOP | {"photo": [PHOTO, other], "sound": SOUND}))


def test_an_upload_is_turned_upright(client, shop):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = image_bytes(noise(), exif=exif)
    answer = client.post("/v1/generate", data={"model": "shop"}, files={"photo": turned}).json()
    same(answer, shop.generate({"photo": noise().rotate(-90, expand=True)}))


def test_labels_are_not_retyped(client):
    def score(size):
        return client.post("/v1/score", json={"model": "shop", "inputs": {"size": size}, "text": "cat"}).json()

    scores = [score(size) for size in ("007", "7", "NA", "null", None)]
    assert len({scored["logprob"] for scored in scores}) == 5
    assert [scored.get("warnings") for scored in scores[:4]] == [None] * 4
    assert score(7) == scores[1]
    assert "never saw the label 'XL'" in score("XL")["warnings"][0]


def test_scores_agree_with_python(client, shop):
    answer = client.post("/v1/score", json={"model": "shop", "inputs": SHOP, "texts": ["a cat", ""]}).json()
    for scored, result in zip(answer["scores"], shop.score(SHOP, ["a cat", ""]), strict=True):
        same(scored, result)
        assert scored["token_logprobs"] == pytest.approx(result.token_logprobs, abs=1e-5)


def test_a_check_agrees_with_python(client, shop):
    settings = {"check": True, "temperature": 1, "seed": 1, "n": 2, "max_new_tokens": 60}
    answer, wanted = generate(client, "shop", SHOP, **settings), shop.generate(SHOP, **settings)
    assert [(candidate["text"], candidate["unsupported"]) for candidate in answer["candidates"]] == [
        (candidate.text, candidate.unsupported) for candidate in wanted.candidates
    ]
    assert [event["text"] for event in generate(client, "shop", SHOP, stream=True, **settings)] == [
        candidate.text for candidate in wanted.candidates
    ]
    assert wanted.text != shop.generate(SHOP, **settings | {"check": False}).text
    assert (answer["verdict"], answer["problems"]) == ("review", [problem.as_json() for problem in wanted.problems])


def test_a_cut_input_is_reported_and_other_columns_pass(client):
    answer = generate(client, "shop", {"note": "one two " * 500, "text": "the target"}, max_new_tokens=1)
    assert "were cut to" in answer["warnings"][0]


@pytest.mark.parametrize("column", ["photo", "sound", "place"])
def test_no_path_or_url_is_opened(client, tmp_path, column, monkeypatch):
    path = tmp_path / {"photo": "a.png", "sound": "a.wav", "place": "a.npy"}[column]
    np.save(path, [1.0, 2.0]) if column == "place" else path.write_bytes(PHOTO if column == "photo" else SOUND)
    (tmp_path / "AAAA").write_bytes(path.read_bytes())  # a name that is also base64
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/{path.name}"
        names = [str(path), path.name, "AAAA", path.as_uri(), url]
        for cell in [*names, [str(path)], {"path": str(path)}, {"bytes": str(path)}, {"path": url}]:
            status, message = refusal(client.post("/v1/generate", json={"model": "shop", "inputs": {column: cell}}))
            assert (status, repr(column) in message) == (422, True)
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "shoop"}, 404, "Did you mean 'shop'"),
        ({"model": None}, 422, "Name a model"),
        ({"inputs": {"prise": 1}}, 422, "Did you mean 'price'"),
        ({"inputs": {"price": "cheap"}}, 422, "The input 'price': 'cheap' is not a number"),
        ({"inputs": {"photo": encoded(PHOTO[:200])}}, 422, "damaged"),
        ({"inputs": {"note": "\ud800"}}, 422, "half of a character"),
        ({"inputs": {"note": 1, "Note": 2}}, 422, "twice"),
        ({"inputs": []}, 422, "as an object"),
        ({"model": "colours", "inputs": {}}, 422, "has no column 'colour'"),
        ({"price": 3}, 422, "Inputs go inside"),
        ({"download": True}, 422, "Unknown key 'download'"),
        ({"beams": 2, "temperature": 1}, 422, "does not sample"),
        ({"inputs": {"note": ["\ud800"]}}, 422, "half of a character"),
        ({"inputs": {"place": [[]] * 600_000}}, 413, "items"),
        ({"max_sentences": "9" * 30}, 422, "too large"),
        ({"guidance": 1e18, "temperature": 1e18, "repetition_penalty": 1e18}, 200, ""),
    ],
)
def test_mistakes_are_explained(client, body, status, words):
    response = client.post("/v1/generate", content=json.dumps({"model": "shop", "inputs": SHOP} | body))
    assert (response.status_code, words in response.text.replace('\\"', '"')) == (status, True)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"n": NaN}', b"[" * 10**5, b'{"n": %s}' % (b"9" * 5000)], ids=range(7)
)
def test_a_body_that_is_no_json_object_is_refused(client, body):
    for headers in ({}, {"Content-Type": "multipart/form-data; boundary=x"}):
        response = client.post("/v1/generate", content=body, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (422, "invalid_request")


def test_an_unknown_route_has_the_same_shape_of_error(client):
    for path, expected in (("/v1/nothing", 404), ("/v1/generate", 405)):
        status, message = refusal(client.get(path))
        assert status == expected and f"GET {path}." in message


def test_the_description_is_typed_from_the_columns(client):
    body = client.get("/openapi.json").json()["paths"]["/v1/generate"]["post"]["requestBody"]["content"]
    schemas = {
        schema["title"]: schema["properties"]["inputs"] for schema in body["application/json"]["schema"]["oneOf"]
    }
    shop = schemas["shop"]["properties"]
    assert shop["size"]["examples"] == ["007", "7", "NA", "S", "null"]
    assert ("number" in shop["price"]["type"], shop["photo"]["contentMediaType"]) == (True, "image/*")
    assert schemas["odd"]["required"] == [ODD]
    assert client.get("/v1/models/shop").json()["inputs"]["sound"]["kind"] == "audio"


def test_the_description_has_the_servers_limits_and_no_default_that_a_form_would_send(client):
    body = client.get("/openapi.json").json()["paths"]["/v1/generate"]["post"]["requestBody"]["content"]
    for content in body.values():
        beams = content["schema"]["oneOf"][1]["properties"]["beams"]
        assert (beams["minimum"], beams["maximum"], "default" in beams) == (1, 16, False)
        assert beams["description"].endswith("Stored: 1.")


def test_a_column_of_any_name_is_described(lm, tmp_path):
    names = ["_sample", "$ref", "model_config", "model", "名前"]
    rows = [dict.fromkeys(names, cell) | {"text": "yes"} for cell in "ab"]
    train(rows, lm, input=dict.fromkeys(names, "label"), steps=1, out=tmp_path / "model", **BRIEF)
    with serving(tmp_path / "model") as client:
        body = client.get("/openapi.json").json()["paths"]["/v1/score"]["post"]["requestBody"]["content"]
    assert list(body["application/json"]["schema"]["properties"]["inputs"]["properties"]) == names
    assert body["multipart/form-data"]["schema"]["required"] == ["model", *(f"inputs.{name}" for name in names)]


def test_a_users_own_kind_serves_and_cannot_reach_the_folder(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "items", dict(encoders.items))

    @graftlm.register_encoder("word")
    class Word(encoders["label"]):
        def parse(self, cell, origin):
            return (origin.folder / cell[1:]).read_text() if cell.startswith("@") else cell

    rows = [{"x": "a", "text": "yes"}, {"x": "b", "text": "no"}]
    model = train(rows, lm, input="x:word", out=tmp_path / "model", steps=2, **BRIEF)
    with serving(tmp_path / "model") as client:
        same(generate(client, None, {"x": "b"}), model.generate({"x": "b"}))
        assert "opens no path" in refusal(client.post("/v1/generate", json={"inputs": {"x": f"@{__file__}"}}))[1]
        assert refusal(client.post("/v1/generate", json={"inputs": {"x": 3}}))[0] == 422
