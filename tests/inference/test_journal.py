"""An interrupted `generate --out` goes on from the texts that it had written."""

import pytest
from support import write_csv

import graftlm
from graftlm.inference.journal import Journal

ROWS = [{"colour": f"red {i}"} for i in range(9)]
FLAGS = ["--temperature", 2, "--seed", 1, "-n", 2, "--max-new-tokens", 8]


@pytest.fixture
def job(colours, cli, tmp_path, monkeypatch):
    """Runs the command, and gives how many rows it wrote, with its output. It is interrupted after `most` rows."""
    add, table = Journal.add, write_csv(tmp_path / "rows.csv", ROWS)

    def run(*more, most=99):
        written = []

        def adding(*own):
            if len(written) == most:
                raise KeyboardInterrupt
            written.append(add(*own))

        monkeypatch.setattr(Journal, "add", adding)
        _, printed, error = cli("generate", colours, "--data", table, "--out", tmp_path / "out.csv", "--json", *more)
        return len(written), printed, error

    return run


@pytest.mark.parametrize("more", [[], ["--check"]])
def test_the_rest_is_written_and_the_table_is_the_same(job, tmp_path, more):
    count, printed, _ = job(*FLAGS, *more)
    whole = (tmp_path / "out.csv").read_bytes()
    (tmp_path / "out.csv").unlink()
    assert job(*FLAGS, *more, most=4)[0] == 4
    assert job(*FLAGS, *more, "--resume", most=2)[0] == 2
    torn = next((tmp_path / "out.csv.unfinished").iterdir())
    torn.write_bytes(torn.read_bytes()[:-9])
    assert job(*FLAGS, *more, "--resume")[:2] == (count - 5, printed)
    assert (tmp_path / "out.csv").read_bytes() == whole
    assert not (tmp_path / "out.csv.unfinished").exists()


def test_what_has_changed_is_written_anew(job, tmp_path):
    job(*FLAGS, most=8)
    assert "--resume would keep them" in job(*FLAGS, most=0)[2]
    assert "other settings" in job("--beams", 2, "--resume", most=0)[2]
    write_csv(tmp_path / "rows.csv", [{"colour": "blue"}] * 3 + ROWS[3:])
    assert job(*FLAGS, "--resume")[0] in (3, 4)


def test_another_model_does_not_get_the_texts(colours, tmp_path):
    runtime, rows = graftlm.load(colours)._runtime, dict(enumerate(ROWS))

    def keys():
        return set(Journal(tmp_path / "a.csv", runtime, False).keys(rows, runtime.model.spec.decoding).values())

    before = keys()
    runtime.model.lm.model.get_input_embeddings().weight.data += 0.01
    assert not before & keys()
