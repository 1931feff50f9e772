"""An interrupted `generate --out` goes on from the texts that it had written."""

import json

import pytest
from chunking import in_chunks
from support import write_csv

import graftlm
from graftlm.core.cells import fingerprint
from graftlm.inference.journal import Journal

ROWS = [{"colour": f"red {i}"} for i in range(9)]
FLAGS = ["--temperature", 2, "--seed", 1, "-n", 2, "--max-new-tokens", 8]


@pytest.fixture
def run_command(colours, cli, tmp_path, monkeypatch):
    """Runs the command, and gives how many rows it wrote, with its output. It is interrupted after `most` rows."""
    add, table = Journal.add, write_csv(tmp_path / "rows.csv", ROWS)

    def run(*more, most=99):
        written = []

        def adding(*args):
            if len(written) == most:
                raise KeyboardInterrupt
            written.append(add(*args))

        monkeypatch.setattr(Journal, "add", adding)
        _, printed, error = cli("generate", colours, "--data", table, "--out", tmp_path / "out.csv", "--json", *more)
        return len(written), printed, error

    return run


@pytest.mark.parametrize("more", [[], ["--check"]])
def test_the_rest_is_written_and_the_table_is_the_same(run_command, tmp_path, more):
    count, printed, _ = run_command(*FLAGS, *more)
    whole = (tmp_path / "out.csv").read_bytes()
    (tmp_path / "out.csv").unlink()
    assert run_command(*FLAGS, *more, most=4)[0] == 4
    assert run_command(*FLAGS, *more, "--resume", most=2)[0] == 2
    torn = next((tmp_path / "out.csv.unfinished").iterdir())
    torn.write_bytes(torn.read_bytes()[:-9])
    assert run_command(*FLAGS, *more, "--resume")[:2] == (count - 5, printed)
    assert (tmp_path / "out.csv").read_bytes() == whole
    assert not (tmp_path / "out.csv.unfinished").exists()


def test_a_large_table_resumes_with_one_count_for_all_its_chunks(run_command, tmp_path):
    run_command(*FLAGS)
    whole = (tmp_path / "out.csv").read_bytes()
    run_command(*FLAGS, most=6)
    with in_chunks(1, large_above=2):
        count, _, log = run_command(*FLAGS, "--resume")
    assert (count, (tmp_path / "out.csv").read_bytes()) == (3, whole)
    assert log.count("Resuming") == 1 and "6 of 9 rows" in log


def test_what_has_changed_is_written_anew(run_command, tmp_path):
    run_command(*FLAGS, most=8)
    assert "--resume would keep them" in run_command(*FLAGS, most=0)[2]
    assert "other settings" in run_command("--beams", 2, "--resume", most=0)[2]
    write_csv(tmp_path / "rows.csv", [{"colour": "blue"}] * 3 + ROWS[3:])
    assert run_command(*FLAGS, "--resume")[0] in (3, 4)


def test_a_journal_of_version_1_resumes_although_it_left_skipped_rows_uncounted(colours, tmp_path):
    model, out = graftlm.load(colours), tmp_path / "out.csv"
    journal, sky = Journal(out, model._runtime, False, []), model.generate({"colour": "blue"})
    run = fingerprint([1, journal.model, model._model.spec.decoding.model_dump_json(exclude={"steer"})])
    journal.folder.mkdir()
    journal.path.write_text(json.dumps([fingerprint([run, 0, {"colour": "red"}]), [[sky._ids, [0, 0], "stop"]]]))
    rows = [{"colour": "red", "text": "done"}, {"colour": "red"}, {"colour": "red"}]
    assert [result.text for result in model.generate(rows, out=out, only_missing=True, resume=True)] == ["sky", "apple"]


def test_another_model_does_not_get_the_texts(colours, tmp_path):
    runtime, rows = graftlm.load(colours)._runtime, dict(enumerate(ROWS))

    def keys():
        return set(
            Journal(tmp_path / "a.csv", runtime, False, range(9)).keys(rows, runtime.model.spec.decoding).values()
        )

    before = keys()
    runtime.model.lm.model.get_input_embeddings().weight.data += 0.01
    assert not before & keys()
