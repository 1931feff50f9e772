"""Work that a release left unfinished goes on. `make_unfinished.py` wrote the fixtures, with that release's code."""

import json
import shutil

import pytest
from make_unfinished import FIXTURES, ROWS, SAMPLED, TRAINING, WRITTEN, rows_for, train_run, workers_digests

import graftlm
from graftlm.storage.folder import read_manifest
from graftlm.storage.migrations import EARLIER_DIGESTS
from graftlm.storage.models import SavedModel
from graftlm.storage.sharing import save_for_others
from graftlm.training.loop.trainer import Trainer
from graftlm.verdict.calibration import Calibration

RELEASES = sorted(FIXTURES.glob("unfinished-*"))
JOURNALS = sorted(FIXTURES.glob("unfinished-*/*.unfinished"))


def assert_resumes(journal, tmp_path, changed=None):
    """`changed` is a folder that was made from the journal's model."""
    _, version, name = journal.name.partition(".")[0].split("-", 2)
    model = FIXTURES / f"format-{version}" / name
    [lines] = [path.read_text().splitlines() for path in journal.iterdir()]
    shutil.copytree(journal, tmp_path / journal.name)
    results = graftlm.load(changed or model, device="cpu").generate(
        rows_for(model), out=tmp_path / journal.stem, resume=True, **SAMPLED
    )
    stored = [json.loads(line)[1][0][0] for line in lines]  # They were sampled without a seed.
    assert len(stored) == WRITTEN and all(ids in [list(result._ids) for result in results] for ids in stored)
    assert not (tmp_path / journal.name).exists()


@pytest.mark.parametrize("journal", JOURNALS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_journal_gives_its_texts(journal, tmp_path):
    assert_resumes(journal, tmp_path)


def test_unfinished_work_outlasts_a_calibration_and_a_save(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-5" / "fields", tmp_path / "old")
    release, stored = FIXTURES / "unfinished-15eced5", SavedModel.open(folder)
    stored.save_calibration(stored.spec.target, Calibration(threshold=0.5, risk=0.05, texts=50, judges={}))
    graftlm.load(folder, device="cpu").save(tmp_path / "new")
    assert json.loads((release / "expected.json").read_text())["workers"] in workers_digests(tmp_path / "new")
    assert_resumes(release / "format-5-fields.jsonl.unfinished", tmp_path, tmp_path / "new")


def test_a_shared_model_has_no_digest_of_the_phrases_that_it_leaves_out(tmp_path):
    model = graftlm.load(FIXTURES / "format-5" / "psa", device="cpu")._model
    save_for_others(model, tmp_path / "shared", "someone/model", self_contained=False, is_whole=False)
    assert EARLIER_DIGESTS in model.record and EARLIER_DIGESTS not in read_manifest(tmp_path / "shared")["training"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_checkpoint_ends_as_its_release_would_have(release, tmp_path, monkeypatch):
    folder = shutil.copytree(release, tmp_path / "copy").resolve()
    manifest = folder / "run" / "graftlm-checkpoint" / "graftlm.json"
    manifest.write_text(manifest.read_text().replace("HERE", folder.as_posix()))
    steps, step = [], Trainer._after_update
    monkeypatch.setattr(Trainer, "_after_update", lambda *args: steps.append(step(*args)))
    score = train_run(folder, resume=True).score(ROWS[0], ROWS[0]["text"]).logprob
    assert len(steps) == 2
    assert score == pytest.approx(json.loads((release / "expected.json").read_text())["score"], abs=0.02)


def test_the_workers_pieces_keep_their_digest():
    expected = json.loads((FIXTURES / "unfinished-15eced5" / "expected.json").read_text())
    assert expected["workers"] in workers_digests(FIXTURES / "format-5" / "fields")


def test_a_run_goes_on_reading_what_its_release_took_for_inputs_and_answers(lm, tmp_path):
    rows = [{"image_id": 700 + i // 6, "prompt": f"cat {i}", "label": i % 3 > 0} for i in range(30)]
    rows, run = [row | {"answer": f"dog {i % 4}"} for i, row in enumerate(rows)], tmp_path / "run"
    as_is, training = ["ratings", "headings", "ids", "escapes"], TRAINING | {"lm": lm, "perceive": False, "lean": False}
    with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
        calls, step = iter([1, 1, 0]), Trainer._after_update
        patch.setattr(Trainer, "_after_update", lambda *args: 1 / next(calls) and step(*args))
        graftlm.train(rows, "answer", run, as_is=as_is, checkpoint_every=1, **training)
    for path in run.glob("graftlm-checkpoint/**/graftlm.json"):
        manifest = json.loads(path.read_text())
        manifest["format_version"], manifest["run"]["settings"]["as_is"] = 5, []
        path.write_text(json.dumps(manifest))
    for _ in range(2):  # The second finds it finished.
        model = graftlm.train(rows, "answer", run, lm=lm, resume=True, **TRAINING)
        assert list(model.inputs) == ["image_id", "prompt", "label"]
