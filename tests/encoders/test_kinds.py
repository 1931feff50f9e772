"""Every kind of input, from cells to text, through training, saving and loading."""

import json
import shutil

import numpy as np
import pytest
from briefly import train_briefly
from media_samples import image_bytes, noise, sound_bytes, tone
from PIL import Image
from support import assert_equal, overfit, prepare, train, write_csv

import graftlm

RED, BLUE = (Image.new("RGB", (40, 24), colour) for colour in ("red", "blue"))
PAIRS = {
    "text": ("a small cat", "a large dog"),
    "label": ("red", "blue"),
    "number": (0.001, 2500),
    "image": (RED, BLUE),
    "audio": (sound_bytes(tone(0.3, 200)), sound_bytes(tone(0.4, 3000))),
    "vector": (np.array([1000.0, 2, 3]), np.array([1001.0, 2, 2])),
    "series": ([[0, 1], [1, 1], [5, 1]], [[0, 1], [0, 1], [0, 1], [0, -4]]),
}
ONLY_VECTORS = {"label": {"read": False}, "number": {"read": False}}


def rows_of(first, second):
    return [{"x": first, "text": "apple"}, {"x": second, "text": "sky"}] * 4


@pytest.fixture
def kinds(tiny_encoder):
    return {"image": {"model": tiny_encoder("dinov2")}, "audio": {"model": tiny_encoder("whisper")}}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("dinov2", "image"), ("wav2vec2", "audio"), ("bert", "text")])
def test_a_tuned_encoder_is_saved_with_its_model(lm, tiny_encoder, family, kind, tmp_path):
    rows, encoder = rows_of(*PAIRS[kind]), shutil.copytree(tiny_encoder(family), tmp_path / "encoder")
    options = {"x": {"model": str(encoder), "tune": True}}
    model = train_briefly(rows, lm, input=f"x:{kind}", columns=options, encoder_lr=1e-3, out=tmp_path / "model")
    shutil.rmtree(encoder)
    saved, loaded = (each.score(rows[0], "sky") for each in (model, graftlm.load(tmp_path / "model", device="cpu")))
    assert_equal(loaded.token_logprobs, saved.token_logprobs)


@pytest.mark.slow
def test_each_kind_steers_the_text_alone_and_with_the_others(lm, kinds, tmp_path):
    whole = [{kind: pair[i] for kind, pair in PAIRS.items()} | {"out": text} for i, text in enumerate(("apple", "sky"))]
    single = [{kind: row[kind], "out": row["out"]} for kind in PAIRS for row in whole]
    rows = [*whole, *single, {"image": [RED, BLUE], "out": "one two"}, {"image": [BLUE, RED], "out": "two one"}]
    settings = {"input": {kind: kind for kind in PAIRS}, "kinds": kinds | ONLY_VECTORS, "out": tmp_path / "model"}
    overfit(rows, lm, target="out", steps=120, batch_size=18, null_share=0, **settings)
    assert [result.text for result in graftlm.load(tmp_path / "model").generate(rows)] == [row["out"] for row in rows]


def test_thirty_sparse_columns(lm):
    rows = [{f"c{i}": value, "text": text} for i in range(30) for value, text in (("red", "apple"), ("blue", "sky"))]
    model = prepare(rows, lm)[0]
    assert len(model.columns.names) == 30
    source = model.encode_rows([{"c17": "red"}])
    assert model.template.tokenizer.decode(source.ids[0]) == "c17: red\ntext:"
    assert source.vectors.mask.sum() == 1


def test_labels_that_look_missing_or_numeric_stay_apart(lm, tmp_path):
    labels = dict(zip(["NA", "null", "None", "007", "7"], ["one", "two", "three", "null", "five"], strict=True))
    table = write_csv(tmp_path / "t.csv", [{"code": code, "text": text} for code, text in labels.items()] * 2)
    model, plan, _ = prepare(table, lm)
    assert model.columns.labels == {"code": sorted(labels)}
    assert {item.example.inputs["code"]: item.example.references[0] for item in plan.train} == labels


@pytest.fixture
def album(tmp_path):
    """A folder of pictures with its metadata.jsonl."""
    (tmp_path / "album").mkdir()
    for name, image in (("red.png", RED), ("blue.png", BLUE)):
        image.save(tmp_path / "album" / name)
    rows = [{"file_name": "red.png", "text": "apple"}, {"file_name": "blue.png", "text": "sky"}] * 4
    (tmp_path / "album" / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "album"


def test_a_replaced_picture_is_seen_by_the_next_run(lm, kinds, album):
    model = train_briefly(album, lm, kinds=kinds)
    red, blue = (result.logprob for result in model.score(album, ["sky"] * 8)[:2])
    BLUE.save(album / "red.png")
    assert model.score(album, ["sky"] * 8)[0].logprob == pytest.approx(blue, abs=1e-5) != red


def test_pictures_alone_keep_the_lm_frozen_and_out_of_the_folder(lm, kinds, album, tmp_path, capsys):
    train_briefly(album, lm, kinds=kinds, quiet=False, out=tmp_path / "model")
    assert "tune frozen" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "model").rglob("*.safetensors")] == ["graft.safetensors"]


def test_a_broken_file_is_named_before_training_and_skipped_on_request(lm, kinds, tmp_path, capsys):
    jpeg = image_bytes(noise(), "JPEG")
    (tmp_path / "good.jpg").write_bytes(jpeg)
    (tmp_path / "half.jpg").write_bytes(jpeg[: len(jpeg) // 2])
    table = write_csv(tmp_path / "t.csv", [{"photo": f"{name}.jpg", "text": "ok"} for name in ("good", "half", "gone")])
    with pytest.raises(graftlm.GraftError, match=r"t.csv, row 2 \(line 3\), column 'photo'.*half.jpg.*first of 2"):
        train(table, "no-such-lm")
    broken = graftlm.inspect(table, "text", lm=lm, kinds=kinds)["broken"]
    assert [(cell["row"], cell["column"]) for cell in broken] == [(2, "photo"), (3, "photo")]
    model = train_briefly(table, lm, kinds=kinds, skip_broken=True)
    assert "Skipped the rows of 2 broken cell(s)" in capsys.readouterr().err
    assert [result.row for result in model.generate(table, skip_broken=True)] == [0]


@pytest.mark.parametrize("library", ["pandas", "datasets"])
def test_other_libraries_tables_train_and_generate(lm, kinds, library):
    module, rows = pytest.importorskip(library), rows_of(RED, BLUE)
    data = module.DataFrame(rows) if library == "pandas" else module.Dataset.from_list(rows)
    model = train_briefly(data, lm, kinds=kinds)
    assert model.inputs == {"x": "image"}
    assert [result.logprob for result in model.generate(data)] == [result.logprob for result in model.generate(rows)]


@pytest.mark.parametrize(("strip", "text"), [(False, "<b>red</b> &amp; <i>sky</i>"), (True, "red & sky")])
def test_html_is_learned_whole_or_stripped(lm, strip, text):
    model, plan, _ = prepare([{"note": "cat", "text": "<b>red</b> &amp; <i>sky</i>"}], lm, strip_html=strip)
    assert plan.train[0].example.references == [text] and model.spec.strip_html == strip


@pytest.mark.parametrize("kind", ["vector", "series"])
def test_a_column_whose_only_cell_is_held_out_keeps_its_shape(lm, kind):
    rows = [{"note": f"cat {i}", "x": None, "text": "ok"} for i in range(20)]
    held = prepare(rows, lm, valid_share=0.1)[1].valid[0].example.inputs["note"]
    rows = [row | {"x": PAIRS[kind][0]} if row["note"] == held else row for row in rows]
    [encoder] = (encoder for column, encoder in prepare(rows, lm, valid_share=0.1)[0].columns if column.name == "x")
    assert encoder.stats.get("width", encoder.stats.get("channels")) == np.shape(PAIRS[kind][0])[-1]


def test_an_empty_list_of_pictures_is_an_empty_cell(lm, kinds):
    rows = [{"x": cell, "text": "ok"} for cell in ([RED], [], np.array([], dtype=object), "[]")]
    report = graftlm.inspect(rows, "text", lm=lm, kinds=kinds)
    assert (report["inputs"]["x"]["kind"], report["inputs"]["x"]["empty"], report["broken"]) == ("image", 3, [])


def test_numbers_and_labels_mean_in_new_rows_what_they_did_in_training(lm, capsys):
    rows = [
        {"price": price, "new": new, "size": "7.0", "text": "ok"} for price, new in (("1.299", True), ("2,5", False))
    ]
    model = train_briefly(rows, lm, kind="size:label")
    capsys.readouterr()
    typed, plain = {"price": "1.299", "new": "TRUE", "size": 7}, {"price": 1299, "new": True, "size": "7.0"}
    assert model.score(typed, "ok").logprob == model.score(plain, "ok").logprob
    assert "never saw" not in capsys.readouterr().err


def test_an_ambiguous_number_is_a_broken_cell(lm):
    report = graftlm.inspect([{"n": cell, "text": "ok"} for cell in ("7", "1,204", "9")], "text", lm=lm)
    assert [(cell["row"], "may mean 1204" in cell["message"]) for cell in report["broken"]] == [(2, True)]
