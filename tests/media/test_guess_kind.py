import numpy as np
import pytest
from media_samples import image_bytes, noise, sound_bytes, tone

from graftlm.media.arrays import read_numbers
from graftlm.media.files import split_names
from graftlm.media.kinds import guess_kind

COLUMNS = {
    "image": [
        ["a.JPG", "b\\c.png", "typo"],
        ["a.png;b.png", '["a.png", "b.png"]', ["a.png"]],
        ["a.jpg, b.jpg"],
        ["a.jpg\nb.jpg"],
        ["https://example.invalid/a.jpg?w=2"],
        ["data:image/png;base64,AAAA"],
        [noise(), [noise(), noise()]],
        [np.array(noise())],
        [{"bytes": image_bytes(noise()), "path": None}],
    ],
    "audio": [
        ["a.wav"],
        [sound_bytes(tone())],
        [["a.wav", "b.wav"]],
        [(tone(), 8000)],
        [(np.int64(8000), tone())],
        [{"array": tone(), "sampling_rate": 8000}],
    ],
    "vector": [[[1, 2], [3, 4]], ["0.1 0.2 0.3 0.4"], ["[1. 2. ... 4.]"], [np.ones((3, 64)), np.ones((5, 64))]],
    "series": [[[1, 2], [3, 4, 5]], ["[[1, 2], [3, 4]]"], [np.ones((50, 3))], ["[1, null, 3]"]],
    None: [
        [],
        [["red", "blue"], '["red"]'],
        ["3,5", "1,200,000,000"],
        ["01 23 45 67 89"],
        ["(1999)"],
        ["36, 37, 38, 39, 40"],
        [1.5, 2, True, np.float32(1)],
        ["For the whole of it, see the file photo.jpg"],
        ["a.jpg", "red", "blue"],
        [{"a": 1}, b"text", "...", "NA", "[]", "word " * 2000],
    ],
}


@pytest.mark.parametrize(("kind", "cells"), [(kind, cells) for kind, columns in COLUMNS.items() for cells in columns])
def test_kinds(kind, cells, tmp_path):
    guess = guess_kind(cells, tmp_path)
    assert (guess and guess[0]) == kind


def test_files_are_looked_into(tmp_path):
    (tmp_path / "photo").write_bytes(image_bytes(noise(), "JPEG"))
    np.save(tmp_path / "v.npy", np.ones(9))
    np.save(tmp_path / "s.npy", np.ones((9, 2)))
    assert [guess_kind([name], tmp_path)[0] for name in ("photo", "v.npy", "s.npy")] == ["image", "vector", "series"]


@pytest.mark.parametrize("cell", ["a,1.jpg;b.webp", "a,1.jpg, b.webp", "a,1.jpg\r\nb.webp", "['a,1.jpg'\n 'b.webp']"])
def test_ways_to_list_files(cell, tmp_path):
    assert split_names(cell, tmp_path) == ["a,1.jpg", "b.webp"]


def test_decimal_commas_between_semicolons_are_one_channel():
    assert read_numbers("0,5;1,25;-2").tolist() == [0.5, 1.25, -2]
    assert read_numbers("0, 5; 1, 25").tolist() == [[0, 5], [1, 25]]
