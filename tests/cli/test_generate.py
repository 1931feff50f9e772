import json

import openpyxl
import pytest
from chunking import in_chunks
from support import COLOURS, overfit, read_csv, write_csv

from graftlm.cli import commands, make_app
from graftlm.cli.arguments import flag_values
from graftlm.engine.generate import generate
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import write_table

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


@pytest.mark.parametrize("extension", ["csv", "jsonl.gz", "parquet", "xlsx"])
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


@pytest.mark.parametrize(
    ("extension", "flags"), [("csv", ["--check"]), ("jsonl", ["--only-missing"]), ("parquet", ["-n", 2])]
)
def test_a_large_table_gets_the_texts_and_messages_of_a_small_one(cli, colours, tmp_path, extension, flags):
    table, out = tmp_path / f"t.{extension}", tmp_path / f"out.{extension}"
    rows = [*GAPS, {"sku": "x", "Colour": "", "Text": ""}] * 3 + [{"Colour": "pink"}, {"Colour": "teal"}]
    write_table(read_table(rows), table, {})

    def run():
        sampling = ["--temperature", 2, "--seed", 1, "--max-new-tokens", 4]
        status, printed, log = cli("generate", colours, "--data", table, "--out", out, "--json", *sampling, *flags)
        messages = [line for line in log.splitlines() if "read in pieces" not in line]
        return status, [(result["row"], result["text"]) for result in lines(printed)], read_table(out).rows, messages

    small = run()
    with in_chunks(2, large_above=4):
        assert run() == small
    assert small[0] == 0 and "3 row(s) have no inputs" in str(small[3]) and "'pink' and 1 more" in str(small[3])


@pytest.mark.parametrize(
    ("last", "message"), [({"colour": b"red"}, "column 'colour'"), ({"colour": "red", "file": b"raw"}, "holds bytes")]
)
def test_a_fault_in_the_last_chunk_shows_before_any_text(cli, colours, tmp_path, monkeypatch, last, message):
    write_table(read_table([{"sku": "a"}] * 9 + [last]), tmp_path / "t.parquet", {})
    monkeypatch.setattr("graftlm.engine.table_job.generate", None)
    with in_chunks(2, large_above=4):
        status, _, log = cli("generate", colours, "--data", tmp_path / "t.parquet", "--out", tmp_path / "out.csv")
    assert status == 2 and "row 10" in log and message in log
    assert not list(tmp_path.glob("*out*"))


def test_the_results_of_a_large_table_are_printed_before_the_last_is_generated(cli, colours, tmp_path, monkeypatch):
    def generate_until_row_8(runtime, rows, settings, indices, *args):
        if 8 in indices:
            raise KeyboardInterrupt
        return generate(runtime, rows, settings, indices, *args)

    monkeypatch.setattr("graftlm.engine.table_job.generate", generate_until_row_8)
    with in_chunks(2, large_above=4):
        printed = cli("generate", colours, "--data", write_csv(tmp_path / "t.csv", [{"colour": "red"}] * 10))[1]
    assert printed == "apple\n" * 8


def test_new_columns_never_replace_the_users(cli, colours, tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"colour": "red", "text": "a", "text_generated": "b"}])
    cli("generate", colours, "--data", table, "--out", table, "-n", 2)
    (row,) = read_csv(table)
    assert list(row.values())[:4] == ["red", "a", "b", "apple"]
    assert list(row)[3:] == ["text_generated_2", "text_generated_3"]


def test_a_formula_that_the_model_writes_stays_text_in_the_named_sheet(cli, lm, tmp_path):
    overfit([{"note": "cat", "text": "=1+2"}], lm, steps=25, out=tmp_path / "model")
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


def test_a_large_table_is_written_although_stdout_was_closed(colours, tmp_path, monkeypatch):
    def closed(value):
        raise BrokenPipeError

    monkeypatch.setattr(commands, "show_json", closed)
    table = write_csv(tmp_path / "t.csv", [{"colour": "red"}] * 20)
    with in_chunks(size=3, large_above=2), pytest.raises(BrokenPipeError):
        commands.generate(str(colours), data=str(table), out=tmp_path / "out.csv", json=True)
    assert [row["text"] for row in read_csv(tmp_path / "out.csv")] == ["apple"] * 20


def test_an_unrelated_file_is_replaced_only_with_overwrite(cli, colours, tmp_path):
    table, book = write_csv(tmp_path / "t.csv", GAPS), openpyxl.Workbook()
    book.create_sheet("Budget")
    book.save(out := tmp_path / "mine.xlsx")
    for command in (["generate", colours, "--data", table], ["check", table, "--output", "Text"]):
        book.save(out)
        status, _, error = cli(*command, "--out", out)
        assert (status, "--overwrite" in error, len(openpyxl.load_workbook(out).worksheets)) == (2, True, 2)
        assert cli(*command, "--out", out, "--overwrite")[0] == cli(*command, "--out", out)[0] == 0
        assert read_table(out).cells("sku")[0] == "007"


def test_a_row_that_is_appended_during_a_fill_stays(cli, colours, tmp_path, monkeypatch):
    (table := tmp_path / "t.csv").write_text("Info\ncolour;text\nred;\n")

    def append_and_generate(*arguments):
        table.write_text(table.read_text() + "blue;\n")
        return generate(*arguments)

    monkeypatch.setattr("graftlm.engine.table_job.generate", append_and_generate)
    assert cli("generate", colours, "--data", table, "--only-missing", "--out", table)[0] == 0
    assert table.read_text() == "Info\ncolour;text\nred;apple\nblue;\n"


@pytest.mark.parametrize("target", ["text", ["text", "title"]], ids=["one", "several"])
def test_a_cell_with_only_a_picture_is_not_missing(lm, tmp_path, target):
    rows = [row | {"title": row["text"]} for row in COLOURS]
    model = overfit(rows, lm, target=target, input="colour", strip_html=True, steps=30)
    rows = [{"colour": "red", "text": text, "title": ""} for text in ('<p><img src="a.jpg"></p>', "<p>&nbsp;<br></p>")]
    model.generate(table := write_csv(tmp_path / "t.csv", rows), out=table, only_missing=True)
    first, second = read_csv(table)
    assert (first["text"], second["text"], bool(first["title"])) == (rows[0]["text"], "apple", target != "text")


def test_a_checked_table_says_how_many_texts_need_a_review(cli, colours, tmp_path):
    table = write_csv(tmp_path / "t.csv", GAPS)
    error = cli("generate", colours, "--data", table, "--check", "--out", tmp_path / "o.csv")[2]
    reviews = [row["text_generated_verdict"] for row in read_csv(tmp_path / "o.csv")].count("review")
    assert reviews and f"{3 - reviews} of 3 texts pass, and {reviews} need a review" in error


def test_every_flag_has_help_of_its_own():
    app = make_app()
    for name in (name for name in app if not name.startswith("-")):
        arguments = app[name].assemble_argument_collection(
            default_parameter=app.default_parameter, parse_docstring=True
        )
        helps = {each.name: each.parameter.help for each in arguments if each.name != "*"}
        assert [flag for flag, text in helps.items() if len((text or "").split()) < 3] == [], name


def test_no_steer_turns_steering_off():
    arguments = make_app().parse_args(["generate", "shoes", "colour=red", "--no-steer"])[1].arguments
    assert flag_values(arguments["flags"]) == {"steer": False}


def test_check_ignores_a_column(cli, tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"colour": c, "shelf": s, "text": f"It is {c}."} for c, s in ("ab", "cd")])
    assert "Checking against 'colour'. " in cli("check", table, "--output", "text", "--ignore", "shelf")[2]


def test_the_app_takes_a_sheet(cli, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("graftlm.app.server.run_app", lambda *arguments: calls.append(arguments))
    cli("app", "book.xlsx", "--sheet", "Shoes", "--encoding", "cp1250")
    assert calls[0][6] == {"sheet": "Shoes", "encoding": "cp1250"}


def test_a_report_replaces_only_a_report(cli, tmp_path):
    table, page = write_csv(tmp_path / "t.csv", GAPS), tmp_path / "index.html"
    command = ("check", table, "--output", "Text", "--report", page)
    assert cli(*command)[0] == cli(*command)[0] == 0 and "by hand" in page.read_text("utf-8")
    page.write_text("<h1>My shop</h1>")
    assert (cli(*command)[0], page.read_text()) == (2, "<h1>My shop</h1>")
