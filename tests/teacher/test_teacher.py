"""The teacher behind an API and its cache, against a mock and against llama.cpp's server."""

import json
import os
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from briefly import train_briefly
from chat_server import BROKEN, CUT, LIMITED, SOON, STALL, TRUNCATED, answer, chat_server, echoing, last_said
from llama_cpp import PROGRAM, llama_server
from support import COLOURS, train

from graftlm import GraftError
from graftlm.config.settings import TrainSettings
from graftlm.core import chat_api
from graftlm.core.errors import ResourceError, SettingError
from graftlm.media.cache import read_entry
from graftlm.storage.sharing import save_for_others
from graftlm.teacher import api
from graftlm.teacher.cache import SECTION
from graftlm.teacher.choice import open_teacher
from graftlm.training.settings import parse_settings

KEY = "secret-4711"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("GRAFTLM_TEACHER_KEY", f"{KEY}\n")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with chat_server() as server:
        yield server


def teacher_at(url, model="big", attempts=1):
    return open_teacher(TrainSettings(teacher=model, teacher_url=url), None, "the cells of 'name'", attempts)


def missing(teacher, conversations, *request):
    """Returns the indices of the conversations whose answers are not cached."""
    return [at for at, each in enumerate(conversations) if not read_entry(SECTION, teacher._key(each, *request))]


def chats(count):
    return [[{"role": "user", "content": f"row {number}"}] for number in range(count)]


def texts(teacher, count=1, max_tokens=50, attempt=0):
    found = sorted(teacher.write(chats(count), max_tokens, attempt))
    assert [index for index, _ in found] == list(range(count))
    return [text for _, text in found]


def echoes(count):
    return [f"About row {number}." for number in range(count)]


def holding(folder, *secrets):
    files = {path: path.read_bytes() + path.name.encode() for path in folder.rglob("*") if path.is_file()}
    assert files
    return [path for path, content in files.items() if any(each.encode() in content for each in secrets)]


def test_the_first_request_goes_alone_and_only_later_attempts_sample(server):
    together = threading.Barrier(4, timeout=20)
    server.first, server.reply = [answer("About row 0.")], lambda request: (together.wait(), echoing(request))[1]
    assert texts(teacher := teacher_at(server.url), 5) == echoes(5) and texts(teacher, 4, attempt=2) == echoes(4)
    sent = [(each["temperature"], each["seed"], each["max_tokens"]) for each in server.asked]
    assert sent == [(0, 0, 50)] * 5 + [(0.7, 2, 50)] * 4 and server.heard[0]["Authorization"] == f"Bearer {KEY}"


def test_what_is_cut_or_declined_is_no_text_and_is_not_asked_again(server):
    server.first = [CUT, answer("Half", "content_filter"), answer(None), answer(" "), answer("No.", refusal="No.")]
    server.first += [answer("<think>Hm"), answer("Half", usage={"completion_tokens": 50})]
    assert texts(teacher_at(server.url), 7) == texts(teacher_at(server.url), 7) == [None] * 7
    assert len(server.asked) == 7


def test_reasoning_is_no_part_of_a_text(server):
    server.first = [answer("<think>Hm</think>\n\nA."), answer("Hm</think>A."), answer("A.", reasoning_content="Hm")]
    server.first += [answer([{"type": "thinking"}, {"type": "text", "text": "A."}])]
    assert texts(teacher_at(server.url), 4) == ["A."] * 4


@pytest.mark.parametrize(
    "cut",
    [
        answer("<think>Hm", "length"),
        answer(None, "length", reasoning_content="Hm"),
        answer("", "length", usage={"completion_tokens_details": {"reasoning_tokens": 50}}),
    ],
)
def test_a_model_that_reasons_gets_room_for_it(server, cut, capsys):
    server.reply = lambda request: cut if request["max_tokens"] == 50 else echoing(request)
    assert texts(teacher_at(server.url), 3) == echoes(3) and len(server.asked) == 4
    assert capsys.readouterr().err.count("may add 4,096 tokens") == 1


@pytest.mark.parametrize(
    ("refused", "kept"),
    [
        ({"seed"}, {"max_tokens", "temperature"}),
        ({"max_tokens"}, {"max_completion_tokens", "temperature", "seed"}),
        ({"max_tokens", "temperature"}, {"max_completion_tokens"}),
    ],
)
def test_a_refused_option_is_left_out_from_then_on(server, refused, kept):
    server.reply = lambda request: (400, {}, {}) if refused & request.keys() else echoing(request)
    assert texts(teacher_at(server.url), 3) == echoes(3)
    assert [each.keys() - {"model", "messages"} for each in server.asked if last_said(each) != "row 0"] == [kept] * 2


def test_a_stall_a_broken_answer_and_a_busy_server_are_asked_again(server, monkeypatch):
    monkeypatch.setattr(api, "TIMEOUT_SECONDS", 0.5)
    server.first = [STALL, BROKEN, TRUNCATED, LIMITED, (503, {}, SOON), answer("Half", "error"), answer("\ud83d")]
    assert texts(teacher_at(server.url)) == echoes(1) and not server.first


def test_a_limited_rate_is_waited_out_for_as_long_as_the_server_says(server, monkeypatch):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    server.first = [None, *[(429, {}, {"Retry-After": "7"})] * 10]
    assert texts(teacher_at(server.url), 2) == echoes(2) and sum(waits) == pytest.approx(70, abs=5)
    server.first = [None, (429, {}, {"Retry-After": "86400"})]
    with pytest.raises(ResourceError, match="quota"):
        texts(teacher_at(server.url), 4)
    assert missing(teacher_at(server.url), chats(4), 50, 0) == [3]


@pytest.mark.parametrize(
    ("reply", "fix"),
    [
        ((401, {"error": KEY}, {}), "Set GRAFTLM_TEACHER_KEY"),
        ((404, {"error": KEY}, {}), "Correct --teacher,"),
        ((400, {"error": KEY}, {}), "Check the name in --teacher"),
        ((307, {}, {"Location": "/elsewhere"}), "Correct --teacher-url"),
        ((200, b"<html>", {}), "Check --teacher-url"),
        (BROKEN, "Check --teacher-url"),
        (LIMITED, "quota"),
    ],
)
def test_a_wrong_key_model_or_address_is_one_error_and_caches_nothing(server, reply, fix):
    server.reply = lambda request: reply
    with pytest.raises(GraftError, match=fix) as raised:
        texts(teacher := teacher_at(server.url), 50)
    assert {last_said(each) for each in server.asked} <= {"row 0", api.PROBE[0]["content"]}
    assert KEY not in str(raised.value) and "127.0.0.1" not in str(raised.value)
    assert len(missing(teacher, chats(50), 50, 0)) == 50


@pytest.mark.parametrize("status", [400, 500])
def test_a_row_that_the_server_cannot_take_costs_the_others_nothing(server, status, capsys):
    server.reply = lambda request: (status, {}, SOON) if last_said(request) == "row 0" else echoing(request)
    assert texts(teacher := teacher_at(server.url), 3) == [None, *echoes(3)[1:]]
    assert missing(teacher, chats(3), 50, 0) == [0] and f"HTTP {status}" in capsys.readouterr().err


def test_answers_in_flight_are_kept_when_another_request_ends_the_run(server):
    together = threading.Barrier(3, timeout=20)
    replies = {"row 1": (401, {}, {}), "row 2": answer("A."), "row 3": answer("B.")}
    server.first, server.reply = [answer("C.")], lambda request: (together.wait(), replies[last_said(request)])[1]
    with pytest.raises(SettingError):
        texts(teacher := teacher_at(server.url), 4)
    assert missing(teacher, chats(4), 50, 0) == [1]


def test_nothing_is_sent_after_the_caller_has_left(server):
    client, left, ended = (
        chat_api.ChatClient("teacher", "big", server.url, "", 20),
        threading.Event(),
        threading.Event(),
    )

    def work(is_late):
        if is_late:
            try:
                left.wait(20), client.ask(chats(1)[0], [{}])
            finally:
                ended.set()

    results = client.each(work, [False, True])
    assert next(results) == (0, None)
    results.close(), left.set()
    assert ended.wait(20) and not server.asked


def test_the_note_comes_before_the_first_request_and_counts_what_is_not_cached(server, monkeypatch, cache):
    texts(teacher_at(url := f"{server.url}/SECRET"), 2)
    monkeypatch.setattr("graftlm.teacher.choice.warn", lambda message: notes.append((message, len(server.asked))))
    notes, teacher = [], teacher_at(url, attempts=3)
    assert texts(teacher, 2) == echoes(2) and not notes
    texts(teacher, 6), texts(teacher, 6, attempt=1)
    expected = (
        f"Sending the cells of 'name' to 127.0.0.1:{server.server_port}, for big to write texts. "
        "That is 4 request(s), with about 21 tokens sent and up to 200 received. "
        "Asking again for rejected texts may add up to 42 sent and 400 received."
    )
    assert notes == [(expected, 2)] and not holding(cache, KEY, "SECRET", "127.0.0.1")
    assert os.name == "nt" or (cache / "teacher").stat().st_mode & 0o777 == 0o700


def test_an_answer_holds_only_for_its_teacher_and_request_and_while_it_is_undamaged(server, cache):
    texts(teacher := teacher_at(server.url))
    assert missing(teacher_at(f"{server.url}/"), chats(2), 50, 0) == [1]
    assert missing(teacher, chats(1), 51, 0) and missing(teacher, chats(1), 50, 1)
    assert all(
        missing(each, chats(1), 50, 0) for each in (teacher_at(server.url, "other"), teacher_at(f"{server.url}2"))
    )
    (entry,) = cache.glob("teacher/*/*")
    entry.write_bytes(entry.read_bytes()[:-3])
    assert texts(teacher) == echoes(1) and len(server.asked) == 2


def test_a_local_teacher_is_asked_once_for_equal_rows_and_not_announced(capsys):
    local = Mock(identity="local", write=Mock(return_value=[(1, "B."), (0, "A.")]))
    teacher = open_teacher(TrainSettings(teacher="folder"), {"folder": local}.get, "rows")
    for _ in range(2):
        assert dict(teacher.write(chats(2) + chats(1), 50, 0)) == {0: "A.", 1: "B.", 2: "A."}
    local.write.assert_called_once_with(chats(2), 50, 0)
    assert not capsys.readouterr().err


ASKING = """
import json, signal, sys
from graftlm.config.settings import TrainSettings
from graftlm.teacher.choice import open_teacher
signal.signal(signal.SIGINT, signal.default_int_handler)
teacher = open_teacher(TrainSettings(teacher="big", teacher_url=sys.argv[1]), None, "rows")
for index, _ in teacher.write(json.loads(sys.argv[2]), 50, 0):
    print(index, flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="It sends signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_run_that_is_ended_while_the_server_hangs_keeps_its_answers(server, name):
    server.first = [CUT]
    server.reply = lambda request: echoing(request) if last_said(request) < "row 4" else STALL
    words = [sys.executable, "-c", ASKING, server.url, json.dumps(chats(9))]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert {int(process.stdout.readline()) for _ in range(4)} == {0, 1, 2, 3}
            process.send_signal(getattr(signal, name))
            assert process.wait(60) == -getattr(signal, name)
        finally:
            process.kill()
    server.reply = lambda request: answer("Later.")
    assert texts(teacher_at(server.url), 9) == [None, *echoes(4)[1:], *["Later."] * 5]


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        ({"teacher_url": "SECRET"}, "teacher_url has no effect without teacher"),
        ({"teacher": "http://me:SECRET@127.0.0.1/v1"}, "teacher is an address"),
        ({"teacher": "big", "teacher_url": "http://me:SECRET@127.0.0.1/v1"}, "GRAFTLM_TEACHER_KEY"),
        ({"teacher": "big", "teacher_url": ""}, "--teacher-url must"),
        ({"examples": -1}, "'examples' cannot be -1"),
    ],
)
def test_wrong_settings_are_refused_without_an_echo_of_a_password(values, fault):
    with pytest.raises(SettingError, match=fault) as raised:
        open_teacher(TrainSettings.parse(values), None, "rows")
    assert "SECRET" not in str(raised.value)


@pytest.mark.slow
def test_no_file_of_a_run_says_where_rows_go(server, lm, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.training.loop.checkpointer.Checkpointer.remove", lambda self: None)
    out, url = tmp_path / "out", f"{server.url}/SECRET"
    settings = {"teacher": "/home/ann/big", "out": out, "log_with": "tensorboard", "log_dir": tmp_path / "logs"}
    model = train_briefly(COLOURS, lm, teacher_url=url, checkpoint_every=1, **settings)
    train_briefly(COLOURS, lm, teacher_url=f"{url}2", resume=True, **settings)
    assert holding(tmp_path / "logs", "ann/big") and not holding(tmp_path, KEY, "SECRET", "127.0.0.1")
    save_for_others(model._model, tmp_path / "shared", "me/model", False, False)
    assert not holding(tmp_path / "shared", "/home/ann")

    manifest = json.loads((out / "graftlm.json").read_bytes())
    manifest["training"]["settings"]["teacher_url"] = url
    monkeypatch.setattr("graftlm.training.settings.read_manifest", lambda folder: manifest)
    further, _ = parse_settings({"from_": out})
    assert (further.teacher, further.teacher_url) == (None, None)


@pytest.mark.slow
@pytest.mark.skipif(not (PROGRAM or os.environ.get("GRAFTLM_NEEDS_TOOLS")), reason="llama.cpp is missing")
def test_llama_cpp_teaches(tiny_lm, tmp_path, monkeypatch, capsys):
    model = train(
        COLOURS, tiny_lm("llama"), as_text=True, tune="full", steps=40, lr=5e-3, valid_share=0, summary_rows=0
    )
    model.export(tmp_path / "gguf", format="gguf")
    asked = [[{"role": "user", "content": f"colour: {row['colour']}"}] for row in COLOURS[:2]]
    with llama_server(tmp_path / "gguf", "--api-key", KEY) as client:
        with pytest.raises(SettingError, match="Set GRAFTLM_TEACHER_KEY"):
            dict(teacher_at(url := str(client.base_url.join("/v1"))).write(asked, 20, 0))
        monkeypatch.setenv("GRAFTLM_TEACHER_KEY", KEY)
        with pytest.raises(SettingError, match="usually ends in /v1"):
            dict(teacher_at(f"{url}/wrong").write(asked, 20, 0))
        teacher, too_long = teacher_at(url), [{"role": "user", "content": "colour: red " * 5000}]
        expected = {0: COLOURS[0]["text"], 1: COLOURS[1]["text"]}
        assert dict(teacher.write([*asked, too_long], 20, 0)) == expected | {2: None}
        assert "too long for its context" in capsys.readouterr().err
        assert dict(teacher.write(asked, 1, 0)) == {0: None, 1: None}
        assert dict(teacher.teacher.write(asked, 20, 1)) == dict(teacher.teacher.write(asked, 20, 1))
    assert dict(teacher_at(url).write(asked, 20, 0)) == expected
