"""Jobs over Parquet shards. Only one test starts Ray, and the others give a worker its pieces in this process."""

import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from briefly import train_briefly
from clusters import WEED, ray_cluster, s3_server
from support import MIXED, MIXED_INPUTS, overfit

import graftlm
from graftlm.cluster import job, pieces
from graftlm.cluster.worker import ShardWorker
from graftlm.config.settings import Decoding, Reading, Running
from graftlm.core import extras
from graftlm.storage.models import SavedModel
from graftlm.verdict.calibration import Calibration

pytestmark = pytest.mark.slow

SAMPLING = {"temperature": 1.0, "seed": 3, "max_new_tokens": 12, "min_new_tokens": 8}


@pytest.fixture(scope="module")
def model(lm, tmp_path_factory):
    train_briefly(MIXED, lm, input=MIXED_INPUTS, out=(folder := tmp_path_factory.mktemp("shards") / "model"))
    return folder


def table_of(count):
    ids = pa.array(range(count), pa.int32())
    return pa.table(
        {"id": ids, "note": [f"cat {at}" for at in range(count)], "size": ["small", "large"] * (count // 2)}
    )


def write_shards(table, folder, sizes, filesystem=None):
    """Their names sort in order only as numbers do, and their row groups do not end where the pieces do."""
    for number, size in enumerate(sizes):
        part = table.slice(sum(sizes[:number]), size)
        pq.write_table(part, f"{folder}/rows-{number + 9}.parquet", row_group_size=25, filesystem=filesystem)


def texts_of(model, table):
    return [result.text for result in graftlm.load(model).generate(table, quiet=True, **SAMPLING)]


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Gives a folder for the shards, and the list of the pieces that were worked on."""
    done = []

    def outcomes(given, store, wanted, _):
        worker = ShardWorker(*pickle.loads(pickle.dumps((given, store))))
        return (done.append(piece) or pickle.loads(pickle.dumps(worker.work(piece))) for piece in wanted)

    monkeypatch.setattr(job, "_outcomes", outcomes)
    (tmp_path / "in").mkdir()
    return tmp_path / "in", done


def test_shards_get_the_texts_and_verdicts_of_one_process(model, here, cli, tmp_path):
    write_shards(table := table_of(100), here[0], [70, 0, 30])
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SAMPLING.items()]
    assert cli("generate", model, "--data", here[0], "--out", tmp_path / "out", "--workers", 2, *flags)[0] == 0
    written = pq.read_table(tmp_path / "out")
    assert written == table.append_column("text", [texts_of(model, table)]) and len(here[1]) == 4
    words = ["check", tmp_path / "out" / "part-*", "--output", "text", "--model", model, "--workers", 1]
    assert cli(*words, "--out", tmp_path / "checked")[1].endswith("of 100 texts pass.\n")
    graftlm.check(written, "text", model=model, out=tmp_path / "one.parquet")
    assert pq.read_table(tmp_path / "checked").to_pylist() == pq.read_table(tmp_path / "one.parquet").to_pylist()


def test_every_piece_has_the_same_columns_and_types(lm, here, tmp_path):
    rows = [{"word": word, "price": price, "tags": ["a"], "text": "yes"} for word, price in (("a", 1), ("b", 2.5))]
    targets = {"price": "number", "tags": "list", "text": "text"}
    overfit(rows, lm, target=targets, out=tmp_path / "model", steps=50)
    write_shards(pa.table({"word": ["a", "b"], "text": ["kept", None]}), here[0], [1, 1])
    graftlm.generate_shards(tmp_path / "model", here[0], out=tmp_path / "out", workers=1, only_missing=True)
    first, second = map(pq.read_table, sorted((tmp_path / "out").iterdir()))
    assert first.schema == second.schema and first["text"].to_pylist() == ["kept"]
    assert second.select(list(targets)).to_pylist() == [{"price": 2.5, "tags": '["a"]', "text": "yes"}]


def test_a_broken_row_is_named_and_the_mended_job_resumes(lm, here, tmp_path):
    train_briefly([{"size": size, "text": "a"} for size in (1, 2)], lm, input="size:number", out=tmp_path / "model")
    sizes, job_of = ["1"] * 80, {"out": tmp_path / "out", "workers": 1, "max_new_tokens": 1}
    write_shards(pa.table({"size": [*sizes[:75], "big", *sizes[76:]]}), here[0], [40, 40])
    with pytest.raises(graftlm.GraftError, match=r"(?s)rows-10.parquet, row 36, column 'size'.*--resume keeps them"):
        graftlm.generate_shards(tmp_path / "model", here[0], **job_of)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [pieces.UNFINISHED]
    pq.write_table(pa.table({"size": sizes[40:]}), here[0] / "rows-10.parquet")
    with pytest.raises(graftlm.GraftError, match="Go on with --resume"):
        graftlm.generate_shards(tmp_path / "model", here[0], **job_of)
    assert graftlm.generate_shards(tmp_path / "model", here[0], resume=True, **job_of)["texts"] == 40
    assert pq.read_table(tmp_path / "out").num_rows == 80


def test_a_job_goes_on_under_the_digest_that_it_began_with(model, here, tmp_path, monkeypatch):
    write_shards(table_of(64), here[0], [64])
    run = partial(graftlm.generate_shards, model, here[0], out=tmp_path / "out", workers=1, max_new_tokens=1)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(job, "job_digests", lambda _: ["earlier"])
        patch.setattr(pieces.PieceStore, "finish", None)
        run()
    monkeypatch.setattr(job, "earlier_job_digests", lambda *_: ["earlier"])
    assert run(resume=True) == {"rows": 64, "texts": 0, "review": 0}
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == list(range(64))


def test_only_checked_pieces_depend_on_the_judge_and_the_calibration(model, judge, tmp_path, monkeypatch):
    def digests():
        jobs = (job.ShardJob(SavedModel.open(folder), Decoding(check=on), Running(), Reading()) for on in (False, True))
        return [job.job_digests(each)[0] for each in jobs]

    folder = shutil.copytree(model, tmp_path / "copy")
    first = digests()
    SavedModel.open(folder).save_calibration("text", Calibration(threshold=0.7, risk=0.05, texts=90, judges={}))
    calibrated = digests()
    monkeypatch.setenv("GRAFTLM_CHECKER", "none")
    assert [len({*each}) for each in zip(first, calibrated, digests(), strict=True)] == [1, 3]


def test_mistakes_get_one_message_and_leave_nothing(model, here, cli, tmp_path, monkeypatch):
    def refusal(*flags):
        status, _, said = cli("generate", model, "--data", here[0], "--out", tmp_path / "out", "--workers", 1, *flags)
        return status == 2 and not (tmp_path / "out").exists() and said

    assert "There is no Parquet file" in refusal()
    pq.write_table(pa.table({"other": ["a"]}), here[0] / "a.parquet")
    assert "has no column 'note'" in refusal()
    assert "--where cannot be used" in refusal("--where", "other = a")
    (here[0] / "b.parquet").write_text("a,b")
    assert "b.parquet is no whole Parquet file" in refusal()
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert "pip install '.[ray]'" in refusal()


@pytest.mark.skipif(not (WEED or os.environ.get("GRAFTLM_NEEDS_TOOLS")), reason="SeaweedFS is missing")
def test_a_worker_that_is_killed_midway_loses_and_doubles_no_row(model, tmp_path):
    table, job_of = table_of(600), {"out": "s3://rows/out", "workers": 2} | SAMPLING
    with s3_server(tmp_path) as store, ray_cluster(nodes=2), ThreadPoolExecutor(1) as pool:
        write_shards(table, "rows/in", [250, 350], store)
        running = pool.submit(graftlm.generate_shards, model, "s3://rows/in", **job_of)
        finished = pieces.Place(store, f"rows/out/{pieces.UNFINISHED}")
        while not (finished.inside() or running.done()):
            time.sleep(0.05)
        workers = [each for each in psutil.Process().children(recursive=True) if "ray::MapWorker" in each.name()]
        assert len({each.ppid() for each in workers}) == 2  # each is on its own node
        workers[0].kill()
        assert not running.done()
        assert running.result()["rows"] == 600
        written = pq.read_table("rows/out", filesystem=store)
    assert written == table.append_column("text", [texts_of(model, table)])


def test_a_partitioned_table_keeps_the_column_that_its_folders_name(tmp_path):
    table = pa.table({"note": ["a", "b", "c"], "land": ["007", "a/b", None]})
    pq.write_to_dataset(table, tmp_path / "rows", partition_cols=["land"])
    found = [row for piece in pieces.divide(tmp_path / "rows") for row in piece.read().to_pylist()]
    assert sorted(found, key=lambda row: row["note"]) == table.to_pylist()
