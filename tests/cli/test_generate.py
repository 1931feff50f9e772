import json

import openpyxl
import pytest
from support import COLOURS, read_csv, train, write_csv

from graftlm.data.readers import read_table

GAPS = [
    {"sku": "007", "Colour": "red", "Text": ""},
    {"sku": "NA", "Colour": "red", "Text": "by hand"},
    {"sku": "", "Colour": "", "Text": ""},
    {"sku": "1.50", "Colour": "blue", "Text": " "},
]


def lines(printed):
    return [json.loads(line) for line in printed.splitlines()]


def test_the_text_alone_goes_to_stdout(cli, colours):
    assert cli("generate", colours, "colour=red") == (0, "apple\n", "")
    assert cli("generate", colours, "colour=blue", "--stream") == (0, "sky\n", "")


def test_json_has_one_object_a_row_in_order(cli, colours, tmp_path):
    (tmp_path / "t.csv").write_text("colour\nblue\n\nred\n")
    first, blank, last = lines(cli("generate", colours, "--data", tmp_path / "t.csv", "--json")[1])
    assert (first["text"], last["text"], last["finish_reason"]) == ("sky", "apple", "stop")
    assert list(blank) == ["text", "logprob", "finish_reason"]


def test_candidates_and_token_logprobs(cli, colours):
    (result,) = lines(cli("generate", colours, "colour=red", "-n", 3, "--logprobs")[1])
    assert len({tuple(candidate["tokens"]) for candidate in result["candidates"]}) == 3
    assert result["tokens"] == [" apple", "</s>"]
    assert result["logprob"] == pytest.approx(sum(result["token_logprobs"]))


def test_flag_values_stay_text(cli, colours):
    assert cli("generate", colours, "colour=red", "--stop", "[1]", "--stop", "- ", "--stop", "pl")[:2] == (0, "ap\n")


@pytest.mark.parametrize("extension", ["csv", "tsv", "json", "jsonl", "jsonl.gz", "parquet", "xlsx"])
def test_out_adds_a_column_and_keeps_every_cell(cli, colours, tmp_path, extension):
    out = tmp_path / f"out.{extension}"
    assert cli("generate", colours, "--data", write_csv(tmp_path / "t.csv", GAPS), "--out", out)[:2] == (0, "")
    table = read_table(out)
    assert table.columns == ["sku", "Colour", "Text", "text_generated"]
    cells = {name: [cell or "" for cell in table.cells(name)] for name in table.columns}
    assert cells.pop("text_generated") == ["apple", "apple", "", "sky"]
    assert cells == {name: [row[name] for row in GAPS] for name in cells}


def test_only_missing_fills_the_gaps_in_place(cli, colours, tmp_path):
    table = write_csv(tmp_path / "t.csv", GAPS)
    printed = cli("generate", colours, "--data", table, "--only-missing", "--out", table, "--json")[1]
    assert [(result["row"], result["text"]) for result in lines(printed)] == [(0, "apple"), (3, "sky")]
    assert read_csv(table) == [GAPS[0] | {"Text": "apple"}, *GAPS[1:3], GAPS[3] | {"Text": "sky"}]
    assert cli("generate", colours, "--data", table, "--only-missing", "--out", table, "--json")[:2] == (0, "")


def test_new_columns_never_replace_the_users(cli, colours, tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"colour": "red", "text": "a", "text_generated": "b"}])
    cli("generate", colours, "--data", table, "--out", table, "-n", 2)
    (row,) = read_csv(table)
    assert list(row.values())[:4] == ["red", "a", "b", "apple"]
    assert list(row)[3:] == ["text_generated_2", "text_generated_3"]


def test_a_formula_that_the_model_writes_stays_text_in_the_named_sheet(cli, lm, tmp_path):
    train([{"note": "cat", "text": "=1+2"}], lm, out=tmp_path / "model")
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("New")):
        sheet.append(["note"])
        sheet.append(["cat"])
    book.save(path := tmp_path / "t.xlsx")
    assert cli("generate", tmp_path / "model", "--data", path, "--sheet", "New", "--out", path)[0] == 0
    book = openpyxl.load_workbook(path)
    assert (book["New"]["B2"].value, book["New"]["B2"].data_type, book["Sheet"]["B2"].value) == ("=1+2", "s", None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give a row, as colour=..."),
        (["color=red"], "no input 'color'. Did you mean 'colour'?"),
        (["red"], "'red' is not COL=VALUE"),
        (["colour=red", "colour=blue"], "given twice"),
        (["colour=red", "--beams", "0"], "'beams' cannot be '0'"),
        (["colour=red", "--beams", "2.5"], "'beams' cannot be '2.5'"),
        (["colour=red", "--beams", "2", "--top-k", "5"], "does not sample"),
        (["colour=red", "--out", "out.pdf"], "names no table format"),
        (["colour=red", "--device", "tpu9"], "'tpu9' is not available"),
        (["--data", "gone.csv"], "gone.csv does not exist"),
    ],
)
def test_mistakes_get_one_message_before_weights_load(cli, colours, monkeypatch, words, message):
    monkeypatch.delattr("graftlm.model.graft.load_lm")
    status, printed, error = cli("generate", colours, *words)
    assert (status, printed) == (2, "")
    assert message in error
    assert error.count("\n") == 1


def test_evaluate_prints_the_contracts_object_or_a_summary(cli, colours, tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"colour": row["colour"], "truth": row["text"]} for row in COLOURS])
    (report,) = lines(cli("evaluate", colours, table, "--target", "truth", "--json", "--beams", 2)[1])
    assert report["examples"] == 16
    assert report["metrics"].keys() >= {"perplexity", "bleu", "rouge1", "rouge2", "rougeL", "rougeLsum"}
    assert report["input_use"]["colour"] > 0.5
    assert report["settings"]["decoding"]["beams"] == 2
    summary = cli("evaluate", colours, table, "--target", "truth", "--metric", "rouge1")[1]
    assert "rouge1     100.00" in summary
    assert "perplexity" not in summary
    assert "Did you mean 'bleu'" in cli("evaluate", colours, table, "--metric", "blue")[2]
