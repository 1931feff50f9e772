"""What an LM is shown before each row, and the words that ask it for a text."""

import json

import pytest
from shops import INVENTED, shop_rows, with_inventions
from support import EXACT

import graftlm
from graftlm.training import job
from graftlm.training.plan.request import EVERY, LONG_PROMPT, ONLY, REMINDER
from graftlm.training.routes import examples

SAID = "Do come and eat here!"


def trained(rows, lm, **settings):
    usual = EXACT | {"tune": "none", "summary_rows": 0, "quiet": True}
    return graftlm.train(rows, "text", lm=lm, **usual | settings)._model


def shown(model):
    return [example.text for example in model.spec.frame.examples]


def test_only_true_texts_of_training_rows_are_shown(parrot, judge):
    rows = [row | {"text": f"{INVENTED} {row['text']}"} if at % 2 else row for at, row in enumerate(shop_rows(30))]
    model = trained(rows[:20], parrot(SAID), valid=rows[20:])
    assert len(shown(model)) == 4 and set(shown(model)) <= {row["text"] for row in rows[:20:2]}
    assert model.spec.decoding.trim and not model.spec.decoding.check
    assert [len(shown(trained(rows, parrot(SAID), examples=count))) for count in (0, 6)] == [0, 6]


@pytest.mark.parametrize("form", ["", "{invention} {text}"])
def test_without_true_texts_the_lm_drafts_its_examples(parrot, judge, form):
    rows = with_inventions(shop_rows(30), form)
    model = trained(rows, parrot(f"{SAID} Parking comes free."), prompt="Describe the shop.", task="facts")
    assert shown(model) == [SAID] * 4 and "Halden" not in model.spec.frame.model_dump_json()
    assert not shown(trained(rows, parrot("Parking comes free."), prompt="Describe the shop.", task="facts"))


def test_the_openings_of_true_texts_take_turns_if_the_lm_finds_them_likely(parrot, judge):
    starts = ["Try", "Visit", "Meet", "Zebra"] * 3
    rows = [row | {"text": f"{start} {row['text']}"} for start, row in zip(starts, shop_rows(12), strict=True)]
    lm = parrot("Try it.", "Visit us!", "Meet me?")
    assert sorted(trained(rows, lm, task="facts").spec.decoding.openings) == ["Meet", "Try", "Visit"]
    assert not trained(shop_rows(12), lm, task="facts").spec.decoding.openings


def test_a_draft_is_shown_without_the_cells_that_it_should_state_and_does_not(parrot, judge):
    rows = with_inventions(shop_rows(30), "{invention} {text}")
    found = trained(rows, parrot(SAID), prompt="Describe the shop.", task="facts").spec.frame.examples
    assert found and all("owner: " in each.row and "food: " not in each.row for each in found)


def test_each_list_of_records_is_drafted_on_its_own(parrot, judge, monkeypatch):
    rows = [
        {"name": row["name"], "staff": [{"name": "Ada", "hours": at}], "dishes": [{"Soup": at}], "text": ""}
        for at, row in enumerate(shop_rows(6))
    ]
    asked, telling = set(), examples._telling
    monkeypatch.setattr(examples, "_telling", lambda plan, row: asked.add(tuple(row)) or telling(plan, row))
    model = trained(rows, parrot(SAID), prompt="Describe the shop.", task="facts")
    assert asked >= {("name", "staff"), ("dishes",)} and set(shown(model)) == {SAID}
    assert all("Ada" in each.row and "Soup" in each.row for each in model.spec.frame.examples)


def test_each_value_of_a_style_label_is_shown_and_no_opening_overrides_it(parrot, judge):
    forms = {"a": "Is {} good?", "b": "Try {} today!", "c": "We recommend {}.", "d": "Avoid {}.", "e": "Hello from {}."}
    kinds = [*"aaaaaabcde"] * 8
    rows = [
        {
            "name": f"{row['name']} {row['seats']}",
            "kind": kind,
            "text": forms[kind].format(f"{row['name']} {row['seats']}"),
        }
        for kind, row in zip(kinds, shop_rows(80), strict=True)
    ]
    spec = trained(rows, parrot("Is it?", "Try it.", "We do.", "Avoid it."), task="facts").spec
    assert sorted(each.row[-1] for each in spec.frame.examples) == [*"abcde"] and not spec.decoding.openings


def test_a_tuned_lm_does_not_train_on_its_examples_even_if_they_were_trimmed(parrot, judge, monkeypatch):
    rows, plans, build = with_inventions(shop_rows(24), "{text} {invention}"), [], job.build
    monkeypatch.setattr(job, "build", lambda plan, train: plans.append(plan) or build(plan, train))
    model = trained(rows, parrot(SAID), tune="lora", examples=2, steps=1, valid_share=0, ground=False)
    taught = [each.references[0] for each in plans[0].dataset.train]
    assert len(shown(model)) == 2 and "Parking" not in "".join(shown(model))
    assert len(taught) == 22 and not any(text.startswith(tuple(shown(model))) for text in taught)


@pytest.mark.parametrize("has_texts", [True, False])
@pytest.mark.parametrize("context", [256, 512])
def test_examples_leave_a_small_context_room_for_the_row_and_its_text(parrot, judge, context, has_texts):
    rows = [row | {"text": row["text"] * has_texts} for row in shop_rows(30)]
    model = trained(rows, parrot(SAID, max_position_embeddings=context), prompt="Describe it.", examples=20)
    assert model.template.overhead <= context / 2 and (context < 512 or shown(model))


def test_a_short_prompt_follows_the_row_and_a_long_one_comes_first(parrot):
    def asked(prompt, **settings):
        frame = trained(shop_rows(24), parrot(SAID), prompt=prompt, examples=0, **settings).spec.frame
        assert frame.users_words == prompt
        return frame.messages("ROW")[0]["content"]

    long = "Be kind. " * (LONG_PROMPT // 8) + "Thanks."
    assert asked("Describe it") in (f"ROW\n\nDescribe it. {ONLY}", f"ROW\n\nDescribe it. {EVERY}")
    assert asked(long).startswith(f"{long}\nROW\n\n{REMINDER}")
    assert asked("Describe it", tune="lora", steps=1) == "ROW\n\nDescribe it"


def test_a_checkpoint_from_before_requests_resumes_with_its_prompt_first(parrot, tmp_path, monkeypatch):
    settings = {"tune": "lora", "steps": 2, "checkpoint_every": 1, "prompt": "Describe it.", "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("graftlm.training.plan.making.with_request", lambda frame: frame)
        patch.setattr(job, "BEGUN_FRAME", {"opening", "cue", "lead"})
        patch.setattr(job, "drop_idle_vectors", lambda *_: 1 / 0)
        trained(shop_rows(24), parrot(SAID), **settings)
    begun = json.loads((tmp_path / "graftlm-checkpoint/graftlm.json").read_bytes())["run"]["begun"]
    assert "request" not in begun["frame"]
    frame = trained(shop_rows(24), parrot(SAID), resume=True, **settings).spec.frame
    assert (frame.prompt, frame.request) == ("Describe it.", "")
