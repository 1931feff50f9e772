"""Rows that are not yet examples: chats, nested objects, packed lists, spans and shop exports."""

import json

import numpy as np
import pytest
from chunking import in_chunks
from exports import NAMES, dataset, pairs, picture, shopify, write, write_lines
from media_samples import sound_bytes, tone
from servers import serving
from support import read_csv, train, write_csv

import graftlm
from graftlm.core.errors import GraftError


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[place % 2], text), strict=True)) for place, text in enumerate(texts)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    "spell",
    [
        lambda *texts: turns(*texts),
        lambda *texts: turns(*texts, keys=("from", "value"), roles=("human", "gpt")),
        lambda *texts: turns(*([{"type": "text", "text": text}] for text in texts)),
        lambda *texts: json.dumps(turns(*texts)),
        lambda *texts: str(turns(*texts)),
        lambda *texts: str(np.array(turns(*texts))),
    ],
)
def test_the_last_answer_of_a_conversation_is_the_target(spell):
    rows = [{"chat": spell("Hi", "It's me")}, {"chat": spell("A", "B", "C", "D")}, {"chat": spell("Well?")}]
    expected = [({"user": "Hi"}, ["It's me"]), ({"history": "user: A\nassistant: B", "user": "C"}, ["D"])]
    assert pairs(rows, "chat") == expected


def test_prompts_completions_and_rejected_answers():
    def row(name):
        prompt = [{"role": "system", "content": f"Be {name}."}, *turns(f"Who is {name}?")]
        chosen, rejected = (turns(text, roles=["assistant"]) for text in (f"A {name} hat", "No idea"))
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    assert pairs(list(map(row, NAMES)), "chosen")[0] == ({"prompt": "Who is Ash?", "system": "Be Ash."}, ["A Ash hat"])


def test_a_whole_conversation_may_be_an_input_and_a_bad_message_is_named():
    rows = [{"chat": turns(name, "Yes"), "text": "Agreed"} for name in NAMES]
    assert pairs(rows)[0][0] == {"chat": "user: Ash\nassistant: Yes"}
    with pytest.raises(GraftError, match=r"row 13, column 'chat': the message .* lacks \"role\""):
        pairs([*rows, {"chat": [{"content": "x"}], "text": "y"}])


def test_a_chat_model_fills_conversations_and_serves_them(tmp_path, lm):
    rows = [{"messages": turns("red", "apple")}, {"messages": turns("blue", "one", "red", "sky")}] * 8
    model = train(rows, lm, target="messages", out=tmp_path / "m")
    assert model.generate({"user": "red"}).text == model.generate({"messages": turns("red")}).text == "apple"
    model.generate([rows[0], {"messages": turns("blue", "one", "red")}], out=tmp_path / "o.jsonl", only_missing=True)
    assert read_lines(tmp_path / "o.jsonl") == rows[:2]
    with serving(tmp_path / "m") as client:
        answer = client.post("/v1/chat/completions", json={"messages": turns("blue", "one", "red")}).json()
        assert answer["choices"][0]["message"]["content"] == "sky"
        assert client.post("/v1/completions", json={"prompt": "red"}).json()["choices"][0]["text"] == "apple"


def test_nested_fields_are_named_with_dots_unless_their_object_is_named():
    rows = [{"t": {"de": f"Hut {name}", "en": f"hat {n}"}, "m": {"a": {"size": n % 3}}} for n, name in enumerate(NAMES)]
    assert pairs(rows, "t.en")[1] == ({"t.de": "Hut Bay", "m.a.size": "1"}, ["hat 1"])
    assert pairs(rows, "t.en", input="m")[1][0] == {"m": '{"a": {"size": 1}}'}
    assert pairs(rows, "t.en", ignore="m")[1][0] == {"t.de": "Hut Bay"}
    assert pairs([{"t": json.dumps(row["t"])} for row in rows], "t.en")[1][0] == {"t.de": "Hut Bay"}
    with pytest.raises(GraftError, match=r"Did you mean 't\.en'"):
        pairs(rows, "t.eng")


def test_each_item_of_a_list_on_the_way_to_the_target_is_a_row():
    parts = [
        {"context": name, "qas": [{"ask": f"{name} {n}?", "a": {"text": [f"x{n}", "y"]}} for n in (1, 2)]}
        for name in NAMES
    ]
    found = pairs([{"parts": parts[:6]}, {"parts": parts[6:]}], "parts.qas.a.text")
    assert (len(found), found[1]) == (24, ({"parts.context": "Ash", "parts.qas.ask": "Ash 2?"}, ["x2", "y"]))


def test_a_model_reads_new_rows_in_the_same_way_and_fills_a_nested_field(tmp_path, lm, cli):
    rows = [
        {"id": n, "about": f"colour={colour},size={n % 3}", "t": {"en": text}}
        for n, (colour, text) in enumerate([("red", "apple"), ("blue", "sky")] * 8)
    ]
    model = train(rows, lm, target="t.en", out=tmp_path / "m")
    assert list(model.inputs) == ["colour", "size"]
    assert cli("generate", tmp_path / "m", "about=colour=blue,size=1", "id=5")[1] == "sky\n"
    assert cli("generate", tmp_path / "m", "colour=red", "size=1")[1] == "apple\n"
    model.generate([rows[0], rows[1] | {"t": {"de": "x"}}], out=tmp_path / "o.jsonl", only_missing=True)
    assert read_lines(tmp_path / "o.jsonl") == [rows[0], rows[1] | {"t": {"de": "x", "en": "sky"}}]
    with serving(tmp_path / "m") as client:
        assert client.post("/v1/generate", json={"inputs": rows[1]}).json()["text"] == "sky"


@pytest.mark.parametrize("separator", [",", "; ", "|", "\n"])
def test_packed_lists_become_columns(separator):
    def cell(n):
        return separator.join([f"name=No. {n}, red", f'note="a, b={n}"', f"fits=S|M{n}", f"by=A &amp; B{n}"])

    rows = [{"name": name, "more": cell(n), "text": "x"} for n, name in enumerate(NAMES)]
    expected = {"name": "Ash", "more.name": "No. 0, red", "note": "a, b=0", "fits": "S; M0", "by": "A & B0"}
    assert pairs(rows)[0][0] == expected
    assert (
        list(pairs(rows, as_is="packed")[0][0]) == list(pairs(rows, input=["name", "more"])[0][0]) == ["name", "more"]
    )
    assert "more.by" in pairs(rows, must_state="more.by")[0][0]


def test_a_cell_that_is_no_packed_list_is_kept_and_equations_are_not_unpacked():
    rows = [{"more": f"size={n},colour={name}", "text": "x"} for n, name in enumerate(NAMES)]
    assert pairs([*rows, {"more": "see the label", "text": "y"}])[-1][0] == {"more.other": "see the label"}
    assert list(pairs([{"ask": f"x={n}, y={n + 1}", "text": "x"} for n in range(12)])[0][0]) == ["ask"]


@pytest.mark.parametrize(
    "times",
    [
        lambda at: {"offset": at / 4, "duration": 0.25},
        lambda at: {"start_ms": 250 * at, "end_ms": 250 * at + 250},
        lambda at: {"Start Time": f"00:00:{at / 4:06.3f}", "End Time": f"0:{at / 4 + 0.25}"},
    ],
)
def test_a_row_may_name_a_span_of_a_recording(tmp_path, times):
    tones = [tone(0.25, 200 * (1 + at)) for at in range(4)]
    write(tmp_path / "wavs" / "talk.wav", sound_bytes(np.concatenate(tones)))
    table = write_lines(tmp_path / "t.jsonl", [{"audio": "talk.wav", **times(at), "text": f"t{at}"} for at in range(5)])
    parsed = dataset(table).parsed
    for example, expected in zip(parsed.examples, tones, strict=True):
        assert list(example.inputs) == ["audio"]
        np.testing.assert_allclose(example.inputs["audio"].load(16000), expected, atol=1e-4)
    assert "row 5" in parsed.broken[0].message and "lies beyond the recording's 1" in parsed.broken[0].message


def test_clips_that_are_cut_already_are_not_cut_again(tmp_path):
    for at in range(3):
        write(tmp_path / f"{at}.wav", sound_bytes(tone(1, 200 + at)))
    rows = [{"audio": f"{at}.wav", "start": 10 * at, "end": 10 * at + 1, "text": "x"} for at in range(3)]
    assert [inputs["audio"].seconds for inputs, _ in pairs(write_lines(tmp_path / "t.jsonl", rows))] == [1, 1, 1]


def test_a_shopify_product_has_all_its_sizes_prices_and_pictures(tmp_path):
    table = write_csv(tmp_path / "t.csv", shopify(tmp_path))
    found = pairs(table, "Body (HTML)")
    inputs = found[1][0]
    assert (len(found), len(inputs.pop("Image Src").items), float(inputs["Variant Price"])) == (11, 2, 21)
    assert inputs == {"Title": "Bay", "Option1 Value": "S; L", "Variant Price": "21.00 to 22.00"}
    with in_chunks(5, 8):
        assert [texts for _, texts in pairs(table, "Body (HTML)")] == [texts for _, texts in found]
    assert pairs(table, "Body (HTML)", input="Handle")[0][0] == {"Handle": "ash"}
    assert dataset(table, "Body (HTML)", as_is="shop").parsed.blank == 25


def test_filling_an_export_changes_one_cell_and_keeps_plain_text_as_text(tmp_path, lm):
    rows = [row | {"Body (HTML)": "<p>a &lt; b</p><p>c</p>" * bool(row["Body (HTML)"])} for row in shopify(tmp_path)]
    table = write_csv(tmp_path / "t.csv", rows)
    model = train(table, lm, target="Body (HTML)", ignore="Image Src", strip_html=True)
    [result] = model.generate(table, out=tmp_path / "o.csv", only_missing=True)
    assert (result.row, result.text) == (33, "a < b\nc")
    rows[33]["Body (HTML)"] = "a &lt; b<br>\nc"
    assert (tmp_path / "o.csv").read_bytes() == write_csv(tmp_path / "expected.csv", rows).read_bytes()
    assert [
        row["row"] for row in graftlm.check(tmp_path / "o.csv", "Body (HTML)", model=model, out=tmp_path / "c.csv")
    ] == list(range(0, 36, 3))
    assert [bool(row["Body (HTML)_verdict"]) for row in read_csv(tmp_path / "c.csv")] == [True, False, False] * 12


def test_woocommerce_variations_join_their_parent_wherever_they_stand():
    def product(n, name):
        main = {"ID": n, "Type": "variable", "SKU": name, "Name": name, "Attribute 1 value(s)": f"7, 7.5, 8, {9 + n}"}
        variation = {"Type": "variation", "Name": f"{name} - 7", "Attribute 1 value(s)": "7", "Description": "Small"}
        return [
            variation | {"ID": 100 + n, "Parent": f"id:{n}", "Regular price": 10 + n},
            main | {"Description": f"<p>{name}</p>\r\\n<p>C:\\\\new</p>"},
            variation | {"ID": 200 + n, "Parent": name, "Regular price": 9},
        ]

    found = pairs([row for item in enumerate(NAMES) for row in product(*item)], "Description")
    inputs = {"Name": "Ash", "Attribute 1 value(s)": "7, 7.5, 8, 9", "Regular price": "9 to 10"}
    assert (len(found), found[0]) == (12, (inputs, ["<p>Ash</p>\n<p>C:\\new</p>"]))


def test_a_magento_product_gathers_attributes_and_pictures_and_skips_those_that_are_missing(tmp_path):
    rows = []
    for n, name in enumerate(NAMES):
        shared = {"product_type": "simple", "description": f"By {name}", "additional_images": "/x/no.jpg,/x/none.jpg"}
        for place, colour in enumerate(("Red", name)):
            picture(tmp_path / "pub" / "media" / "x" / f"{name}{place}.jpg", 2 * n + place)
            own = {"base_image": f"/x/{name}{place}.jpg", "additional_attributes": f"has_options=0,color={colour}"}
            rows.append(shared | own | {"sku": f"{name}-{place}", "name": f"{name}-{colour}"})
        listed = f"sku={name}-0,color=Red,size=S|sku={name}-1,color={name},size=M"
        own = {"configurable_variations": listed, "additional_attributes": f"has_options=1,material=Wool|{name}&reg;"}
        rows.append(shared | own | {"sku": name, "name": f"{name} &amp; Co", "product_type": "configurable"})
        rows.append({"sku": name, "store_view_code": "de", "description": "Von uns"})
    read = dataset(write_lines(tmp_path / "t.jsonl", rows), "description")
    inputs = dict(read.parsed.examples[0].inputs)
    assert (len(read.parsed.examples), len(inputs.pop("base_image").items)) == (12, 2)
    assert inputs == {"name": "Ash & Co", "color": "Red; Ash", "size": "S; M", "material": "Wool; Ash®"}
    assert "none of its pictures was found" in read.schema.left_out["additional_images"]


def test_a_released_model_reads_its_tables_as_before(tmp_path, lm):
    rows = [
        {"a": {"b": "x &amp; y"}, "c": "k=1,l=2 &amp;", "text": "sky"},
        {"a": {"b": 1}, "c": "k=2,l=3", "text": "a"},
    ] * 3
    train(rows, lm, as_is="all", out=tmp_path / "m", steps=1)
    manifest = json.loads((path := tmp_path / "m" / "graftlm.json").read_text())
    del manifest["model"]["recipe"], manifest["model"]["constants"]
    manifest["model"] |= {"target": "text", "lexicon": None}
    path.write_text(json.dumps(manifest | {"format_version": 4}))
    assert pairs(rows, from_=tmp_path / "m")[0][0] == {"a": '{"b": "x &amp; y"}', "c": "k=1,l=2 &amp;"}


def test_a_question_stays_beside_its_twin_and_even_if_it_holds_the_answer():
    rows = [
        {"prompt": f"Fix: hi {name}", "n": len(name), "chat": turns(f"Fix: hi {name}", f"Hi, {name}!")}
        for name in NAMES
    ]
    assert list(dataset(rows, "chat").schema.inputs) == ["n", "user"]


def test_an_answer_with_no_weight_is_not_learned_and_a_function_call_is_a_turn():
    bad = {"role": "assistant", "content": "Bad", "weight": 0}
    call = {"role": "assistant", "function_call": {"name": "look"}}
    rows = [{"chat": [*turns("A", "B", "C"), bad]}, {"chat": [*turns("D"), bad]}, {"chat": [*turns("E"), call]}]
    first, second = pairs(rows, "chat")
    assert first == ({"user": "A"}, ["B"]) and "look" in second[1][0]


def test_the_server_names_the_parts_of_a_chat_that_it_does_not_read(tmp_path, lm):
    train([{"messages": turns(name, "Yes")} for name in NAMES], lm, target="messages", steps=1, out=tmp_path / "m")
    messages = [{"role": "system", "content": "Be brief."}, *turns("A", "B", "Ash")]
    with serving(tmp_path / "m") as client:
        warnings = client.post("/v1/chat/completions", json={"messages": messages}).json()["warnings"]
    assert [warning.split("'")[2] for warning in warnings] == ["system", "history"]


def test_the_generated_answers_of_a_chat_are_checked_against_its_questions(capsys):
    graftlm.check([{"chat": turns(f"Who is {name}?"), "chat_generated": name} for name in NAMES], "chat_generated")
    assert "Checking against 'user'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cells",
    [
        lambda n: {"ID": 100 - 7 * n, "Name": NAMES[n], "Regular price": n % 5, "Stock": n % 3},
        lambda n: {"Type": ["simple", "variable"][n % 2], "Ref": NAMES[n]},
        lambda n: {"Handle": NAMES[n], "Image Src": ""},
    ],
)
def test_a_few_names_of_a_shop_do_not_make_an_export(cells):
    assert dataset([cells(n) | {"text": f"Text {n}"} for n in range(12)]).recipe.layouts == {}


def test_nothing_of_a_variant_is_lost_unremarked(tmp_path, capsys):
    rows = shopify(tmp_path)
    rows[1]["Body (HTML)"] = "Only in L"
    rows.append(rows[3] | {"Title": "Moor", "Body (HTML)": "Another cap"})
    found = pairs(write_csv(tmp_path / "t.csv", rows), "Body (HTML)", input=["Title", "Variant SKU"])
    assert found[0][0] == {"Title": "Ash", "Variant SKU": "AshS; AshL"} and found[-1][1] == ["Another cap"]
    assert "skipped 1 text(s) in the 'Body (HTML)' of variants" in capsys.readouterr().err


def test_packed_keys_match_in_any_case():
    rows = [{"more": f"{['Size', 'size'][n % 2]}={n % 5},name={name}", "text": "x"} for n, name in enumerate(NAMES)]
    assert pairs(rows)[1][0] == {"Size": "1", "name": "Bay"}


def test_the_times_of_a_span_each_have_their_own_unit(tmp_path):
    write(tmp_path / "a.wav", sound_bytes(tone(3, 440)))
    rows = [{"audio": "a.wav", "offset": n, "duration_ms": 800, "text": NAMES[n]} for n in range(3)]
    assert [inputs["audio"].seconds for inputs, _ in pairs(write_csv(tmp_path / "t.csv", rows))] == pytest.approx(
        [0.8] * 3
    )
