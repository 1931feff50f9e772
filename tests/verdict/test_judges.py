"""The judges that run on this machine, against plain transformers, and how they are chosen."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from media_samples import noise
from tiny_judges import SIZE, save_judge

import graftlm
from graftlm import GraftError
from graftlm.config.judging import Judging
from graftlm.lm.rounded.linear import rounded_of
from graftlm.media.pictures import parse_pictures
from graftlm.model.verdicts import chosen_judges
from graftlm.verdict.judges import classifier, pictures
from graftlm.verdict.judges.base import Pair, judges
from graftlm.verdict.judges.choice import NAME_FILE, Judges
from graftlm.verdict.judges.deberta import kernel_for
from graftlm.verdict.judges.panel import Panel

# The second is far longer than the tiny DeBERTa's table of positions.
PAIRS = [Pair("the {mug} is red.", "It is red."), Pair("Ann has 3 cats. " * 12, "Ann has a dog."), Pair("a", "b")]
QUESTION = '\n\nChoose your answer: based on the paragraph above can we conclude that "'
OPTIONS = '"?\n\nOPTIONS:\n- Yes\n- No\nI think the answer is '


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    for module in (classifier, pictures):
        monkeypatch.setattr(module, "fast_dtype", lambda device: torch.float32)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("GRAFTLM_CHECKER")
    monkeypatch.delenv("GRAFTLM_PICTURE_CHECKER")


def named(name):
    return Panel(judging=Judging(judge=str(name)))


def plainly(folder, *texts):
    """One pair's probabilities, with nothing of ours."""
    inputs = tf.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    if "T5" not in Path(folder).name:
        return tf.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0].softmax(0).tolist()
    logits = tf.AutoModelForSeq2SeqLM.from_pretrained(folder)(**inputs, decoder_input_ids=torch.tensor([[0]])).logits
    return logits[0, 0, [3, 209]].softmax(0).tolist()


@pytest.mark.parametrize("family", ["deberta", "roberta"])
def test_a_batch_equals_transformers_pair_by_pair(tmp_path, family, monkeypatch):
    monkeypatch.setattr("graftlm.verdict.judges.deberta.CACHED_SCORES", 5000)  # The long pair's heads take turns.
    judge = named(folder := save_judge(tmp_path, family)).for_texts("english")
    assert bool(judge.packed) == (family == "deberta")
    for pair, found in zip(PAIRS, judge(PAIRS), strict=True):
        _, contradicted, supported = plainly(folder, *pair)
        assert found == pytest.approx((supported, contradicted), rel=1e-3)


def test_a_judge_in_int8_agrees_with_transformers_and_with_itself_in_any_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("tiny_judges.SIZE", SIZE | {"hidden_size": 64, "intermediate_size": 128})
    monkeypatch.setattr("tiny_judges.SPREAD", 0.15)
    judge = named(folder := save_judge(tmp_path)).for_texts("english")
    if not kernel_for(judge.model.config):
        pytest.skip("the kernel has no fast variant for this processor")
    assert rounded_of(judge.model.deberta.encoder.layer[0].output.dense).matrix
    expected = torch.tensor([plainly(folder, *pair)[:0:-1] for pair in PAIRS])
    found, alone = torch.tensor(judge(PAIRS)), torch.tensor([judge([pair])[0] for pair in PAIRS])
    assert (found - expected).abs().mean() < (expected - expected.roll(1, 0)).abs().mean() / 10
    assert (found - alone).abs().max() < 0.005


def test_a_judges_table_stays_as_it_was_published_and_its_batches_keep_to_their_tokens(tmp_path, monkeypatch):
    folder = save_judge(tmp_path / "wide")
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder).half()
    model.save_pretrained(half := save_judge(tmp_path / "half"))
    model.float().save_pretrained(folder)
    monkeypatch.setattr("graftlm.verdict.judges.classifier.fast_dtype", lambda device: torch.float32)
    judge, expected = named(half).for_texts("english"), named(folder).for_texts("english")(PAIRS)
    assert judge.model.get_input_embeddings().weight.dtype == torch.float16 and judge(PAIRS) == expected
    shutil.rmtree(half, ignore_errors=True)  # A server's model may be replaced, with its copy of the judge.
    monkeypatch.setattr("graftlm.verdict.judges.classifier.CPU_TOKENS", 1)
    sizes, packed = [], judge.packed
    monkeypatch.setattr(judge, "packed", lambda pairs: sizes.append(len(pairs)) or packed(pairs))
    assert judge(PAIRS) == [pytest.approx(each, rel=1e-3) for each in expected] and set(sizes) == {1}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot replace a mapped file.")
def test_a_loaded_judge_does_not_take_the_table_of_one_that_replaces_it(tmp_path):
    judge = named(folder := Path(save_judge(tmp_path / "judge"))).for_texts("english")
    expected, other = judge(PAIRS), tf.AutoModelForSequenceClassification.from_pretrained(folder)
    other.get_input_embeddings().weight.data = -other.get_input_embeddings().weight.data
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "other" / "model.safetensors").replace(folder / "model.safetensors")
    assert judge(PAIRS) == expected


@pytest.mark.parametrize(
    ("name", "family", "worded"),
    [
        ("MiniCheck-DeBERTa", "deberta", "[SEP]".join),
        ("MiniCheck-RoBERTa", "roberta", "</s>".join),
        ("MiniCheck-Flan-T5", "t5", lambda pair: "predict: " + "</s>".join(pair)),
        ("FactCG-DeBERTa", "deberta", lambda pair: pair.evidence + QUESTION + pair.claim + OPTIONS),
    ],
)
def test_a_checker_reads_what_its_authors_give_it(tmp_path, name, family, worded):
    judge = named(folder := save_judge(tmp_path / name, family, None)).for_texts("english")
    for pair, found in zip(PAIRS[:2], judge(PAIRS), strict=False):
        assert found == (pytest.approx(plainly(folder, worded(pair))[1], rel=1e-3), None)
    full = Pair("x" * (judge.capacity - 2 * judge.length("x") + 1), "y")
    assert sum(map(judge.length, full)) == judge.capacity
    assert [found is None for found in judge([Pair("x" * 512, "y"), full])] == [True, False]


@pytest.mark.parametrize(("name", "family"), [("nli", "deberta"), ("minicheck", "roberta"), ("minicheck", "t5")])
def test_a_spelled_special_token_stays_text(tmp_path, name, family):
    classes = ["entailment", "not_entailment"] if name == "nli" else None
    judge = named(save_judge(tmp_path / name, family, classes)).for_texts("english")
    spelled = Pair("a [SEP] b </s> c[CLS]", "<s> d [SEP]</s>")

    def marks(pair):
        return [token for token in judge._encode(pair)["input_ids"] if token in judge.tokenizer.all_special_ids]

    assert marks(spelled) == marks(Pair("a", "b")) and judge([spelled])[0].contradicted is None


def test_a_judge_that_overflows_gives_no_judgement(tmp_path):
    judge = named(save_judge(tmp_path)).for_texts("english")
    judge.model.classifier.bias.data.fill_(torch.inf)
    assert judge(PAIRS[:1]) == [None]


def test_pictures_are_judged_as_transformers_does_and_leave_nothing_behind(tmp_path, origin, cache, monkeypatch):
    monkeypatch.setattr(pictures, "BATCH_PAIRS", 2)
    monkeypatch.setattr(pictures, "REMEMBERED_PICTURES", 1)
    judge = Panel(Judges(pictures=(folder := save_judge(tmp_path / "eye", "siglip")))).for_pictures()
    seen, claims = [parse_pictures(noise(n), origin).items[0] for n in (0, 1)], ["The mug is RED", "a dog"]
    tokenizer, preprocessor = (kind.from_pretrained(folder) for kind in (tf.AutoTokenizer, tf.SiglipImageProcessorPil))
    ids = tokenizer([claim.lower() for claim in claims], padding="max_length", max_length=64, return_tensors="pt")
    pixels = preprocessor([picture.load() for picture in seen], return_tensors="pt")
    expected = tf.SiglipModel.from_pretrained(folder)(ids["input_ids"], **pixels).logits_per_text.sigmoid().flatten()
    too_long, unknown, *found = judge([Pair(seen[0], "x" * 64), Pair(seen[0], "狗")] + [
        Pair(picture, claim) for claim in claims for picture in seen
    ])  # fmt: skip
    assert [each.supported for each in found] == pytest.approx(expected.tolist(), rel=1e-4)
    assert too_long is unknown is None and not cache.exists()


def test_a_named_judge_must_load_and_a_default_one_need_not(tmp_path, capsys, monkeypatch):
    absent = str(tmp_path / "absent")
    panel = Panel(Judges(english=absent, pictures=save_judge(tmp_path / "blind")))
    assert [panel.for_texts("english"), panel.for_texts("english"), panel.for_pictures()] == [None] * 3
    warnings = capsys.readouterr().err
    assert warnings.count("none will pass") == warnings.count("is no SigLIP model") == 1
    with pytest.raises(GraftError, match="absent is not there"):
        named(absent).for_texts("english")
    with pytest.raises(GraftError, match="none of its classes is named entailment"):
        named(save_judge(tmp_path / "sentiment", classes=None)).for_texts("english")
    monkeypatch.setenv("GRAFTLM_CHECKER", absent)
    with pytest.raises(GraftError, match="absent is not there"):
        Panel().for_texts("english")
    assert named("none").for_texts("english") is named("none").name("english") is None


def test_a_name_follows_the_weights_and_not_their_place(tmp_path):
    first, other = (save_judge(tmp_path / place / "judge", seed=seed) for seed, place in enumerate("ab"))
    moved = shutil.copytree(first, tmp_path / "c" / "judge")
    assert named(first).name("english") == named(moved).name("english") != named(other).name("english")
    assert str(tmp_path) not in named(first).name("english")
    assert named(f"some/judge@{'a' * 40}").name("english") != named(f"some/judge@{'b' * 40}").name("english")
    assert named(Judges().english).name("multilingual") == Panel().name("english") == Judges().english


def test_a_copy_keeps_its_name_and_its_form_of_input(tmp_path):
    save_judge(tmp_path / "english", classes=None)
    (tmp_path / "english" / NAME_FILE).write_text(name := f"some/MiniCheck@{'a' * 40}")
    panel = Panel(Judges(copies={"english": str(tmp_path / "english")}))
    assert (panel.name("english"), panel.for_texts("english").checker) == (name, "minicheck")


def test_a_copy_without_a_name_is_of_the_recorded_judge(tmp_path):
    panel = Panel(Judges(english=f"some/judge@{'a' * 40}", copies={"english": save_judge(tmp_path)}))
    assert panel.name("english") == panel.name("summaries") == panel.stored.english
    assert panel.for_texts("english")(PAIRS[:1])[0]


TOY = """
from graftlm.verdict.judges.base import Judgement, TextJudge, judges


@judges.register("toy")
class Toy(TextJudge):
    @classmethod
    def takes(cls, name, url):
        return name == "no-dragons" or (url or "").startswith("toy://")

    def __call__(self, pairs):
        return [Judgement(0.001 if "dragon" in pair.claim else 0.999, 0) for pair in pairs]
"""


def test_a_new_judge_is_one_file_that_says_which_names_and_urls_it_takes(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    package = sys.modules["graftlm.verdict.judges"]
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setattr(judges, "items", dict(judges.items))
    rows = [{"name": "Zizzi", "text": text} for text in ("Zizzi is here.", "Zizzi has a dragon.")]
    for choice in ({"judge": "no-dragons"}, {"judge": "any", "judge_url": "toy://here"}):
        assert [each["verdict"] for each in graftlm.check(rows, "text", **choice)] == ["pass", "review"]
        assert Panel(judging=Judging(**choice)).name("english") == f"toy:{choice['judge']}"
    stored = Panel(chosen_judges(Judges(), Judging(judge="no-dragons")))
    assert (type(stored.for_texts("english")).__name__, stored.name("english")) == ("Toy", "toy:no-dragons")
