"""`--tune none`, and tables with no texts or only a few."""

import json
from dataclasses import replace

import pytest
import torch
from chunking import in_chunks
from PIL import Image
from servers import generate, serving
from support import EXACT, prepare, read_csv, write_csv
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM

import graftlm
from graftlm.core.errors import DataError, SettingError
from graftlm.training import job
from graftlm.training.dataset import read_dataset
from graftlm.training.plan import make_plan
from graftlm.training.plan.memory import Footprint
from graftlm.training.settings import parse_settings

PROMPT = "Describe the product in one short sentence."
SHADES = ["red", "blue", "green", "black", "white"]
QUICK = EXACT | {"prompt": PROMPT, "summary_rows": 0, "decoding": {"max_new_tokens": 4}}


def shop(texts, rows=60):
    """The first twelve rows are all red, and have no size."""
    cells = [
        {"name": f"Cap {n}", "colour": SHADES[n // 12 % 5], "size": "SML"[n % 3] * (n >= 12), "price": 10 + n % 17}
        for n in range(rows)
    ]
    return [row | {"text": f"{row['name']} is {row['colour']}." * (n < texts)} for n, row in enumerate(cells)]


def planned(rows, lm, **settings):
    chosen, options = parse_settings(EXACT | {"lm": lm, "target": "text", "prompt": PROMPT} | settings)
    return make_plan(read_dataset(rows, None, chosen), chosen, options)


@pytest.fixture(scope="module")
def chat_lm(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("chat"), {"max_position_embeddings": 1024, "num_hidden_layers": 2}
    return str(save_tiny_lm(folder, "llama", make_tokenizer(chat=True), **sizes))


@pytest.fixture(scope="module")
def untuned(chat_lm, tmp_path_factory):
    graftlm.train(shop(0), "text", folder := tmp_path_factory.mktemp("untuned"), lm=chat_lm, quiet=True, **QUICK)
    return folder


def test_it_is_the_lm_itself_on_a_prompt(untuned, chat_lm):
    generator, row = graftlm.load(untuned), {"name": "Hat", "colour": "red", "price": 3}
    model = generator._model
    assert model.spec.tune == "none" and not model.trainable_state_dict() and model.columns.null is None
    ids = model.preprocessor.source(row | {"price": "3"})[0]
    plain = AutoModelForCausalLM.from_pretrained(chat_lm).generate(torch.tensor([ids]), max_new_tokens=4)
    (result,) = generator.generate([row], check=True)
    assert result.text == model.template.text(plain[0, len(ids) :].tolist()).strip() and result.verdict
    assert "not tuned" in (untuned / "README.md").read_text()


def test_it_is_served(untuned):
    row = {"name": "Hat", "colour": "red", "price": 3}
    with serving(untuned) as client:
        answer = generate(client, untuned.name, row)
    assert json.dumps(graftlm.load(untuned).generate([row])[0].text) in json.dumps(answer)


def test_pictures_need_the_lms_own_tower(chat_lm, tiny_lm):
    rows = [{"photo": Image.new("RGB", (32, 32), shade), "text": ""} for shade in SHADES]
    model = graftlm.train(rows, "text", lm=tiny_lm("idefics3"), quiet=True, **QUICK | {"summary_rows": 1})._model
    assert model.spec.tune == "none" and model.columns.perceived and model.record["scores"]["data"] == "new"
    with pytest.raises(SettingError, match="give --lm one that takes such inputs"):
        planned(rows, chat_lm)


def test_a_new_column_needs_only_a_prompt(chat_lm, cli, tmp_path):
    table, out = write_csv(tmp_path / "shop.csv", shop(0, 30)), tmp_path / "model"
    words = ["train", table, "--ignore", "text", "--lm", chat_lm, "--out", out, "--set", "decoding.max_new_tokens=3"]
    assert "give --prompt" in cli(*words, "--target", "blurb")[2]
    assert "Did you mean 'colour'?" in cli(*words, "--target", "color", "--prompt", PROMPT)[2]
    status, _, log = cli(*(words := [*words, "--target", "blurb", "--prompt", PROMPT]))
    assert status == 0 and "has no column 'blurb'. It is taken as a new one" in log, log
    assert "No texts, so nothing trains" in log and "|name: Cap 0" in log.replace(PROMPT, "") and "Target:" not in log
    assert "of 16 new texts pass" in log and "rouge" not in log
    assert "nothing to resume" in cli(*words, "--resume")[2]
    status, _, log = cli("generate", out, "--data", table, "--out", tmp_path / "out.csv")
    assert status == 0, log
    assert "blurb" in read_csv(tmp_path / "out.csv")[0]
    write_csv(table, shop(0, 31))
    assert "other rows" in cli(*words, "--resume")[2]


@pytest.mark.parametrize("texts", [0, 1, 3, 10])
def test_with_few_texts_every_row_shows_what_the_columns_are(chat_lm, texts):
    spec = (plan := planned(shop(texts), chat_lm)).spec
    assert (spec.tune, spec.task, spec.few_inputs, plan.schedule.steps) == ("none", "facts", False, 0)
    assert {name: set(values) for name, values in plan.dataset.columns.labels.items()} == {
        "colour": set(SHADES),
        "size": set("SML"),
    }
    assert spec.decoding.model_dump(exclude_defaults=True) == {} and not plan.dataset.columns.projecting
    assert (spec.main_lexicon.must_state, spec.main_lexicon.english, spec.main_lexicon.punctuated) == ([], True, True)
    report = graftlm.inspect(shop(texts), "text", lm=chat_lm, prompt=PROMPT, quiet=True)
    assert set(json.loads(json.dumps(report))["inputs"]) == {"name", "colour", "size", "price"}


def test_few_texts_are_trained_on_if_that_is_asked_for_or_the_lm_is_a_base_one(chat_lm, lm, capsys):
    assert planned(shop(19), chat_lm).spec.tune == "none"
    for rows, name, settings in ((20, chat_lm, {}), (10, lm, {}), (10, chat_lm, {"steps": 5})):
        assert planned(shop(rows), name, **settings).spec.tune == "full"
    assert "instruction-tuned" not in capsys.readouterr().err
    assert planned(shop(0), lm).spec.tune == "none" and "not instruction-tuned" in capsys.readouterr().err


def test_few_pairs_are_trained_on_with_unpaired_texts(chat_lm, monkeypatch):
    def stop(context):
        raise ZeroDivisionError(context.plan.spec.tune)

    monkeypatch.setattr(job, "prepare", stop)
    with pytest.raises(ZeroDivisionError, match="full"):
        graftlm.train(shop(10), "text", lm=chat_lm, unpaired=["A cap."], **QUICK)


def test_a_run_that_began_to_train_on_few_texts_goes_on_with_that(chat_lm, tmp_path, monkeypatch):
    """Such a run is one of an earlier release, which always trained."""
    settings = QUICK | {"lm": chat_lm, "checkpoint_every": 1, "quiet": True}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("graftlm.training.plan.choices._can_do_untuned", lambda *_: False)
        patch.setattr(job, "drop_idle_vectors", lambda *_: 1 / 0)
        graftlm.train(shop(4, 4), "text", tmp_path, **settings)
    assert graftlm.train(shop(4, 4), "text", tmp_path, resume=True, **settings)._model.spec.tune == "full"


def test_without_texts_the_rows_and_the_prompt_decide_the_task_and_the_language(chat_lm):
    talk = "Ann asks whether the parcel has left the depot, and Ben says that it has not. " * 4
    assert planned([{"talk": f"{n}. {talk}", "text": ""} for n in range(9)], chat_lm).spec.task == "summary"
    assert planned([{"mood": mood, "text": ""} for mood in ("sad", "glad") * 5], chat_lm).spec.task == "open"
    german = planned(shop(0), chat_lm, prompt="Beschreibe das Produkt in einem kurzen und sachlichen Satz.")
    assert german.spec.main_lexicon.english is False
    steered = planned(shop(0), chat_lm, must_state="colour").spec
    assert steered.decoding.steers and steered.main_lexicon.must_state == ["colour"]


def test_many_texts_are_neither_tokenised_nor_given_memory(chat_lm, monkeypatch):
    monkeypatch.setattr("graftlm.training.plan.making.MEASURED_TEXTS", 5)
    plan = planned(shop(60), chat_lm, tune="none")
    assert len(plan.train) == 5 and not plan.states_facts and Footprint(plan).trained == 0
    model = graftlm.train(shop(60), "text", lm=chat_lm, tune="none", quiet=True, **QUICK | {"summary_rows": 2})
    assert set(model._model.record["scores"]["metrics"]) == {"passed", "score"}


@pytest.mark.parametrize(
    ("texts", "settings", "words"),
    [
        (0, {"prompt": None}, "Every row of the data has a blank 'text'.* --prompt"),
        (0, {"tune": "lora"}, "nothing to train on.* drop --tune lora"),
        (0, {"method": "repr"}, "nothing to train on.* drop --method repr"),
        (0, {"target": ["text", "colour"]}, "Only a lone target"),
        (30, {"tune": "none", "method": "repr"}, "Drop --tune none"),
        (30, {"tune": "none", "copy_head": True}, "must train: the copy head"),
        (30, {"tune": "none", "unpaired": ["A cap."]}, "nothing trains"),
        (0, {"kind": "place:vector"}, "the vector column 'place' needs learned vectors.* --ignore place"),
    ],
)
def test_what_cannot_work_is_refused(chat_lm, texts, settings, words):
    rows = [row | ({"place": [n, 1.5]} if "kind" in settings else {}) for n, row in enumerate(shop(texts))]
    with pytest.raises((DataError, SettingError), match=words):
        graftlm.train(rows, **{"target": "text", "lm": chat_lm} | QUICK | settings)


def test_it_learns_lora_from_later_texts_and_keeps_its_frame(untuned, tmp_path):
    further = EXACT | {"from_": untuned, "steps": 2, "summary_rows": 0, "quiet": True}
    graftlm.train(shop(8), out=tmp_path, **further)
    before, after = (graftlm.load(folder)._model for folder in (untuned, tmp_path))
    assert after.spec.tune == "lora" and after.spec.frame == before.spec.frame and not after.columns.projecting
    assert any(weight.any() for name, weight in after.adapter_state_dict().items() if "lora_B" in name)
    with pytest.raises(SettingError, match="nothing trains"):
        graftlm.train(shop(8), tune="none", **further)
    with pytest.raises(DataError, match="drop --from"):
        graftlm.train(shop(0), **further)


def test_it_exports_as_the_plain_lm(untuned, chat_lm, cli, tmp_path):
    assert cli("export", untuned, "--out", tmp_path / "plain")[0] == 0
    exported, own = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (tmp_path / "plain", chat_lm))
    assert exported.keys() == own.keys() and all(torch.equal(exported[name], own[name]) for name in own)


def test_a_large_lm_stays_in_int8_on_the_kernel(chat_lm, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("graftlm.training.plan.presets.LARGE", 0)
    monkeypatch.setattr("graftlm.training.rounding.validation_loss", None)
    graftlm.train(shop(60), "text", out := tmp_path / "model", lm=chat_lm, tune="none", **QUICK | {"precision": "auto"})
    log = cli("generate", out, "name=Hat", "colour=red", "price=3", "--explain")[2]
    assert "Engine: kernel (" in log and "int8)" in log


def test_the_prefix_method_needs_no_training_either(chat_lm):
    model = prepare(shop(0), chat_lm, "prefix", prompt=PROMPT)[0]
    assert model.spec.tune == "none" and not model.trainable_state_dict()


def test_a_dataset_follows_its_new_texts(chat_lm):
    settings, options = parse_settings(EXACT | {"lm": chat_lm, "target": "text", "prompt": PROMPT})
    bare = read_dataset(shop(0), None, settings)
    written = [replace(each, references=[f"It is {each.inputs['colour']}."]) for each in bare.unwritten[:50]]
    taught = bare.with_texts(written[:45], written[45:])
    assert len(taught.unwritten) == 10 and not taught.has_few_texts and taught.run_digest() != bare.run_digest()
    plan = make_plan(taught, settings, options)
    assert (plan.spec.tune, plan.samples, len(plan.train), len(plan.valid)) == ("full", 45, 45, 5)
    assert plan.spec.main_lexicon.must_state == ["colour"] and plan.schedule.steps
    assert make_plan(taught.with_texts(written[:3], []), settings, options).spec.tune == "none"


@pytest.mark.parametrize("target", ["text", "blurb"])
def test_the_rows_of_a_large_table_stay_on_the_disk(chat_lm, tmp_path, target):
    with in_chunks():
        plan = planned(write_csv(tmp_path / "shop.csv", shop(3, 100)), chat_lm, target=target)
    assert len(plan.dataset.rows) == 100 and not isinstance(plan.dataset.rows, list) and plan.spec.tune == "none"


@pytest.mark.parametrize(
    ("prompt", "english"),
    [
        ("SEO meta description", True),
        ("Describe this bag, which comes in Italian leather.", True),
        ("Write a product description in German.", False),
        ("Beschreibe das Produkt in einem kurzen Satz.", False),
    ],
)
def test_without_texts_the_language_is_the_one_that_the_prompt_names_or_has(chat_lm, prompt, english):
    assert planned(shop(0), chat_lm, prompt=prompt).spec.main_lexicon.english is english
