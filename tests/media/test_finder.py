"""Files that are not where their cells say."""

from pathlib import Path

import pytest
from briefly import train_briefly
from exports import NAMES, dataset, pairs, picture, shopify, sound, write_lines

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.io.media_finder import located_cells
from graftlm.tables.layouts.base import Wanted
from graftlm.tables.shaping import open_table


def table(folder, name, place, cell, make=picture):
    for n in range(6):
        make(folder / place.format(n), 200 + n)
    return write_lines(folder / "t.jsonl", [{name: cell.format(n), "text": NAMES[n]} for n in range(6)])


@pytest.mark.parametrize(
    ("place", "cell"),
    [
        ("img/{}.png", "{}.png"),
        ("pub/media/catalog/m/{}.png", "/m/{}.png"),
        ("img/m/{}.png", "m\\{}.png"),
        ("img/P-00{}.jpg", "P-00{}"),
        ("P-00{}.jpg", "P-00{}"),
        ("img/{0}/P-{0}.png", "P-{}"),
    ],
)
def test_the_one_subfolder_that_fits_is_found(tmp_path, place, cell):
    picture(tmp_path / "other" / "0.png")
    found = pairs(table(tmp_path, "id", place, cell))
    assert len({inputs["id"].digest for inputs, _ in found}) == 6


def test_two_folders_that_fit_are_named_and_media_decides(tmp_path):
    table(tmp_path, "clip", "raw/c{}.wav", "c{}", sound)
    path = table(tmp_path, "clip", "clean/c{}.wav", "c{}", sound)
    with pytest.raises(GraftError, match=r"column 'clip': files with its names are in .*clean and .*raw.*--media"):
        dataset(path)
    assert pairs(path, media=tmp_path / "raw")[0][0]["clip"].source.source == tmp_path / "raw" / "c0.wav"
    assert pairs(path, as_is="media")[0][0] == pairs(path, kind="clip:text")[0][0] == {"clip": "c0"}
    with pytest.raises(GraftError, match=r"nowhere is no folder\. Give --media"):
        dataset(path, media="nowhere")


def test_a_missing_file_is_named_and_numbers_are_not_taken_for_files(tmp_path):
    path = table(tmp_path, "photo", "img/{}.png", "{}.png")
    (tmp_path / "img" / "3.png").unlink()
    [broken] = dataset(path).parsed.broken
    assert broken.row == 4 and "3.png" in broken.message and "--media" in broken.message
    assert dataset(table(tmp_path, "age", "img/{}.png", "{}")).schema.inputs["age"][0] == "number"


def test_a_model_looks_beside_a_new_table_before_the_place_of_its_training(tmp_path, lm, tiny_encoder, monkeypatch):
    old = table(tmp_path / "old", "photo", "../store/{}.png", "{}")
    model = train_briefly(old, lm, media=tmp_path / "store", kinds={"image": {"model": tiny_encoder("dinov2")}})
    new = table(tmp_path / "new", "photo", "img/{}.png", "{}", lambda path, seed: picture(path, 0))
    assert len({round(result.logprob, 5) for result in model.score(new, ["a"] * 6)}) == 1
    assert len({result.logprob for result in model.score(old, ["a"] * 6)}) == 6
    monkeypatch.chdir(tmp_path / "old")
    assert model.score({"photo": "2"}, "a").logprob == pytest.approx(model.score(old, ["a"] * 6)[2].logprob, abs=1e-4)


def test_media_holds_the_files_of_urls_and_is_stored_as_given(tmp_path):
    path = table(tmp_path, "photo", "all/train/a {}.png", "https://shop.invalid/p/a%20{}.png?v=1")
    read = dataset(path, media=tmp_path / "all")
    assert read.parsed.broken == [] and read.recipe.media == {"photo": (tmp_path / "all").resolve().as_posix()}


def test_pictures_are_found_in_the_folder_that_was_named_and_only_once(tmp_path):
    for n in range(6):
        picture(tmp_path / "pictures" / f"{n}.png", n)
    write_lines(tmp_path / "notes" / "t.jsonl", [{"file": f"{n}.png", "imgid": n, "text": NAMES[n]} for n in range(6)])
    assert [list(inputs) for inputs, _ in pairs(tmp_path)] == [["file"]] * 6


def files_of(path, **settings):
    """The files that the cells of the column `photo` lead to, from the table's folder. A missing one is None."""
    table = open_table(path, Reading(**settings), [], Wanted("text"))
    cells = located_cells(table, "photo", range(len(table.rows)))
    names = [Path(name) for cell in cells for name in (cell if isinstance(cell, list) else [cell])]
    return [name.relative_to(path.parent).as_posix() if name.is_file() else None for name in names]


@pytest.mark.parametrize(
    ("place", "cell"),
    [
        ("a{}.png", "https://shop.invalid/s/files/1/a{}.png?v=1"),
        ("img/rosé {}.png", "https://shop.invalid/p/ros%C3%A9%20{}.png#top"),
        ("img/rose\u0301{}.png", "https://shop.invalid/p/ros%C3%A9{}.png"),
        ("img/{}/main.png", "https://shop.invalid/p/{}/main.png"),
        ("img/mb{}.png", "/m/b/mb{}.png"),
    ],
)
def test_an_address_is_matched_to_its_copy(tmp_path, place, cell):
    found = pairs(table(tmp_path, "photo", place, cell))
    assert len({inputs["photo"].digest for inputs, _ in found}) == 6


def test_each_address_in_a_cell_is_matched_though_most_have_no_copy(tmp_path):
    cell = ", ".join(f"https://shop.invalid/{side}{{0}}.png?v=1" for side in "abc")
    path = table(tmp_path, "photo", "img/b{}.png", cell)
    assert files_of(path)[:3] == [None, "img/b0.png", None]
    assert not any(files_of(path, download=True) + files_of(path, as_is=["media"]))


def test_an_ambiguous_address_is_not_guessed(tmp_path, capsys):
    for name in ("x/twice.png", "y/twice.png", "x/main.png", "01/shoe.png", "2023/01/shoe.png", "2024/01/shoe.png"):
        picture(tmp_path / "img" / name)
    ends = ["twice.png", "1/main.png", "2/main.png", "2024/01/shoe.png", "2025/01/shoe.png"]
    path = write_lines(tmp_path / "t.jsonl", [{"photo": f"https://shop.invalid/{end}", "text": end} for end in ends])
    assert files_of(path) == [None, None, None, "img/2024/01/shoe.png", None]
    assert capsys.readouterr().err.count("share a name") == 1


def test_a_shop_is_asked_only_for_the_pictures_that_it_lacks(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", shopify(tmp_path))
    path.write_text(path.read_text().replace("img/", "https://shop.invalid/files/"))
    assert dataset(path, "Body (HTML)").schema.inputs["Image Src"][0] == "image"
    for file in sorted(tmp_path.glob("img/*"))[3:]:
        file.unlink()
    assert "only some of its pictures" in str(dataset(path, "Body (HTML)").schema.left_out["Image Src"])
