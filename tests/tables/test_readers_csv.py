import csv
import gzip
import lzma

import pytest

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table

CLEAN = 'name,code,text\nKids\' Rain Hat,007,"a, b"\nCafé,NA,null\n'
ROWS = [{"name": "Kids' Rain Hat", "code": "007", "text": "a, b"}, {"name": "Café", "code": "NA", "text": "null"}]


def separated(separator):
    return CLEAN.replace(",", separator).replace(f'"a{separator} b"', "a, b")


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", expect=(), **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Reading(**options), expect)

    return read


UNTIDY = {
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "pipes": separated("|"),
    "declared separator": "sep=:\r\n" + separated(":"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "title": "Spring range\n" + CLEAN,
    "padded titles": "Spring range,,\nExported,today,\n,,\n" + CLEAN,
    "title with a comma": "Shoes, spring\n\n" + separated(";"),
    "title like a column": "Text\n\n" + CLEAN,
    "blank rows around": "\n\n" + CLEAN + "\n,,\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "separator after each row": CLEAN.replace("\n", ",\n").replace("text,", "text"),
    "spaced headers": CLEAN.replace("name,code", " name , code\u00a0"),
    "spaces after commas": 'name, code, text\nKids\' Rain Hat, 007, "a, b"\nCafé, NA, null\n',
    "repeated header": CLEAN.replace("Café", "name,code,text\nCafé"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "xz": lzma.compress(CLEAN.encode()),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-le", "cp1252")},
}


@pytest.mark.parametrize("expect", [(), ("text",), ("absent",)])
@pytest.mark.parametrize("variant", UNTIDY)
def test_untidy_equals_clean(read, variant, expect):
    table = read(UNTIDY[variant], expect=expect)
    assert (table.columns, table.rows) == (["name", "code", "text"], ROWS)


def test_only_guesses_and_skips_are_noted(read, capsys):
    assert read(CLEAN).notes == []
    assert "cp1252" in read(UNTIDY["cp1252"]).notes[0]
    assert "Spring range" in read(UNTIDY["title"]).notes[0]
    assert "totals" in read(CLEAN + "Total,7,\n").notes[0]
    assert capsys.readouterr() == ("", "")


def test_lines_count_from_the_top_of_the_file(read):
    assert read('sep=,\nTitle\n\na,b\n"1\n2",x\n3,y\n').lines == [5, 7]


def test_blank_rows_between_data_keep_their_place(read):
    assert read("a,b\n1,2\n\n,\n3,4\n").rows == [{"a": "1", "b": "2"}, {}, {}, {"a": "3", "b": "4"}]
    assert read("a,b\n\n,\n3,4\n").rows == [{}, {"a": "3", "b": "4"}]
    assert read("a\n1\n\n3\n\n").cells("a") == ["1", "", "3"]
    assert read('a\n1\n""\n').cells("a") == ["1", ""]


@pytest.mark.parametrize("expect", [(), ("text",)])
@pytest.mark.parametrize("cells", [["red, warm", "blue, cold"], ["59,90", "12,50"], ["a; b", "c; d"]])
def test_one_column_is_not_split(read, cells, expect):
    assert read("text\n" + "\n".join(cells), expect=expect).cells("text") == cells


def test_expected_names_find_a_lone_column_under_a_title(read):
    assert read("My list\nThe Text\nx\n", expect=["the_text"]).rows == [{"The Text": "x"}]


def test_a_cell_equal_to_an_expected_name_is_no_header(read):
    assert read("a,b\ntext,x\ny,z\n", expect=["text"]).columns == ["a", "b"]


def test_blank_header_over_data_is_named(read):
    assert read(",text\nfirst,x\nsecond,y\n").columns == ["Unnamed: 0", "text"]


def test_long_cell_leaves_the_global_limit_alone(read):
    limit = csv.field_size_limit()
    assert len(read("a,b\n1," + "x" * 300_000).rows[0]["b"]) == 300_000
    assert csv.field_size_limit() == limit


def test_a_stray_zero_byte_is_not_utf16(read):
    assert read("first,second,new\n\0,,x\n").cells("first") == ["\0"]
    assert read("first,second,new\n" + "\0a" * 9 + ",,x\n").cells("first") == ["\0a" * 9]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("cells", [["Acme™", "Café"], ["5 €"], ["Größe", "½"], ["“ação”"], ["3 m²", "£20", "Ærø"]])
def test_a_few_western_characters_are_read_right(read, cells, encoding):
    content = "name;price;text\r\n" + "".join(f"Hat;29.64;{cell}\r\n" for cell in cells)
    assert read(content.encode(encoding)).cells("text") == cells


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("cell", ["Acme™", "Nike®", "½ in", "£20", "Größe", "<meta charset=latin-1> é"])
@pytest.mark.parametrize("rows", [1, 100])
def test_a_table_of_little_but_symbols_is_read_right(read, cell, rows, encoding):
    table = read(("size,note\n" + f"S,{cell}\n" * rows).encode(encoding))
    assert table.cells("note") == [cell] * rows
    assert bool(table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [
        ("cp1250", "Żółta koszula z długim rękawem"),
        ("cp1251", "привет друг"),
        ("cp1253", "Δερμάτινη τσάντα"),
        ("cp1255", "מכנסי גברים"),
        ("cp1256", "حقيبة جلدية"),
        ("cp932", "スニーカーです"),
        ("gb18030", "黄色长袖衬衫"),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 10_000])
def test_other_code_pages_are_read_right(read, encoding, cell, plain_rows):
    table = read(("name,price\n" + "Wool hat,12\n" * plain_rows + f"{cell},5\n").encode(encoding))
    assert table.cells("name")[-1] == cell
    assert f"read as {encoding}. If '{cell[:9]}" in table.notes[0]


def test_one_german_word_is_not_chinese(read):
    content = "Größe;Preis\n" + "".join(f"{30 + size};{size},90\n" for size in range(12))
    assert read(content.encode("cp1252")).columns == ["Größe", "Preis"]


@pytest.mark.parametrize(("cell", "good_rows"), [("Mütze für 25 €", 1000), ("Кожаная сумка", 2)])
def test_a_stray_byte_in_utf8_is_an_error_with_its_line(read, cell, good_rows):
    with pytest.raises(GraftError, match=f"line {good_rows + 2}: byte 0xe9 is not valid utf-8.*--encoding"):
        read(("name\n" + f"{cell}\n" * good_rows).encode() + b"Caf\xe9\n")


def test_ascii_with_control_characters_gets_no_note(read):
    assert not read("a,b\n\x1b[1mx,\x0b\x7f\n\x1a").notes


def test_tsv_without_quoting(read):
    assert read('a\tb\n"Great" shoe\t1\n"open\t2\n', "t.tsv").cells("a") == ['"Great" shoe', '"open']


def test_options_overrule_guesses(read):
    assert read("a;b,c\n1;2,3\n", separator="comma").columns == ["a;b", "c"]
    assert read("a\nпривет\n".encode("cp1251"), encoding="cp1251").cells("a") == ["привет"]
    for content in (CLEAN.encode("utf-16-le"), ("\ufeff" + CLEAN).encode("utf-16-be")):
        assert read(content, encoding="utf-16").rows == ROWS
    with pytest.raises(GraftError, match=r"encoding 'nope' is unknown.*--encoding"):
        read(CLEAN, encoding="nope")
    with pytest.raises(GraftError, match=r"separator '::' is not usable.*--separator"):
        read(CLEAN, separator="::")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n1,2,3\n", "line 3: the row has 3 field"),
        ("a,b\n1,2\nHat, red,\n", "line 3: the row has 3 field"),
        ("a,b\nx,y,z\nu,v,w\n", "line 2: the row has 3 field"),
        ("a,b\n1,2\n1\n", "line 3: the row has 1 field"),
        ('a,b\n1,"open\n2,x\n', "line 2: a quote"),
        ('a,b\n1,"open\n2,"x"\n', "line 2: a quote"),
        ("a,b,a\n1,2,3\n", "line 1: two columns are called 'a'"),
        ("", "is empty"),
        (",,\n,,\n", "is empty"),
        ("a,b\n", "no rows below its header"),
        pytest.param("a\né\n".encode() + b"plain\n" * 40_000 + b"\xff\n", "line 40003: byte 0xff", id="stray byte"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or cut short"),
        (lzma.compress(CLEAN.encode())[:-9], "damaged or cut short"),
        (b"PK\x03\x04broken", "damaged or cut short"),
        (b"PAR1\0broken", "damaged or cut short"),
        (b"\xd0\xcf\x11\xe0", "old Excel file"),
        (b"\0\0\0\0\1\2", "binary data"),
    ],
)
def test_errors_name_file_and_cause(read, content, message):
    with pytest.raises(GraftError, match=rf"t\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "options", "code"),
    [
        ("a,b\n1,2,3\n", {}, "separator"),
        (CLEAN, {"separator": "::"}, "separator"),
        (CLEAN, {"encoding": "nope"}, "encoding"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "encoding"),
        ("1,1\n2,3\n", {}, "header"),
    ],
)
def test_an_error_about_an_option_has_its_code_and_names_its_flag_only_in_the_fix(read, content, options, code):
    with pytest.raises(GraftError) as raised:
        read(content, **options)
    assert raised.value.code == code and f"--{code}" in raised.value.fix and "--" not in raised.value.fault


def test_missing_file_suggests_a_neighbour(read, tmp_path):
    read(CLEAN, "shoes.csv")
    with pytest.raises(GraftError, match=r"does not exist. Did you mean 'shoes.csv'"):
        read_table(tmp_path / "shoe.csv")


def test_content_overrules_the_extension(read):
    assert read(CLEAN, "t.xlsx").rows == read(CLEAN, "t.json").rows == read(CLEAN, "t.txt").rows == ROWS
    assert "despite its extension" in read('{"a": 1}\n{"a": 2}\n').notes[0]
    assert read("[id],b\n1,2\n").columns == ["[id]", "b"]


def test_folder_with_metadata(read, tmp_path):
    with pytest.raises(GraftError, match=r"without metadata\.csv"):
        read_table(tmp_path)
    read("file_name,text\na.jpg,x\n", "metadata.csv")
    table = read_table(tmp_path)
    assert (table.folder, table.rows) == (tmp_path, [{"file_name": "a.jpg", "text": "x"}])


def test_stray_quotes_in_an_unquoted_tsv_swallow_no_rows(tmp_path):
    (tmp_path / "t.tsv").write_text('name\ttext\na\t"Big screen\nb\tsmall\nc\twidth 12"\n')
    assert read_table(tmp_path / "t.tsv").cells("text") == ['"Big screen', "small", 'width 12"']
