"""An interrupted `generate --out` goes on from the texts that it had written."""

import json

import pytest
from chunking import in_chunks
from pydantic import create_model
from support import write_csv

import graftlm
from graftlm.config.settings import Decoding
from graftlm.engine.journal import Journal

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


def test_moved_rows_keep_their_texts_and_equal_rows_share_none(run_command, tmp_path):
    rows, flags = [{"colour": "red"}] * 4 + ROWS[:2], ["--temperature", 9, "--min-new-tokens", 8, "--max-new-tokens", 8]
    write_csv(tmp_path / "rows.csv", rows)
    run_command(*flags, most=5)
    [journal] = (tmp_path / "out.csv.unfinished").iterdir()
    write_csv(tmp_path / "rows.csv", [{"colour": "blue"}, {"colour": "red"}, *reversed(rows)])
    assert len(journal.read_text().splitlines()) == 5
    count, printed, _ = run_command(*flags, "--resume")
    assert (count, len({json.loads(line)["text"] for line in printed.splitlines()})) == (3, 8)


def test_a_setting_that_graftlm_gains_changes_no_key(colours, tmp_path):
    runtime, rows = graftlm.load(colours)._runtime, dict(enumerate(ROWS))
    journal, settings = Journal(tmp_path / "a.csv", runtime, False, range(9)), runtime.model.spec.decoding
    later = create_model("Decoding", __base__=Decoding, newer=(int, 1))
    assert journal.keys(rows, settings) == journal.keys(rows, later(**settings.model_dump()))
    assert journal.keys(rows, settings) != journal.keys(rows, later(**settings.model_dump(), newer=2))


def test_a_job_leaves_the_journal_of_one_that_still_runs(colours, tmp_path):
    runtime = graftlm.load(colours)._runtime
    first, second = (Journal(tmp_path / "a.csv", runtime, False, []) for _ in range(2))
    first.add("a", [])
    second.add("b", [])
    first.remove()
    assert list(first.folder.iterdir()) == [second.path]
    second.remove()
    assert not first.folder.exists()


def test_another_model_does_not_get_the_texts(colours, tmp_path):
    runtime, rows = graftlm.load(colours)._runtime, dict(enumerate(ROWS))

    def keys():
        return set(
            Journal(tmp_path / "a.csv", runtime, False, range(9)).keys(rows, runtime.model.spec.decoding).values()
        )

    before = keys()
    runtime.model.lm.model.get_input_embeddings().weight.data += 0.01
    assert not before & keys()
