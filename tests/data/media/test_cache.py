import shutil

import diskcache
import pytest

from graftlm.data.media.cache import has_entry, read_entry, write_entry


class Unwanted:
    def __reduce__(self):
        return pytest.fail, ("The entry was unpickled.",)


def test_an_entry_is_never_unpickled(cache):
    with diskcache.Cache(cache / "images", sqlite_journal_mode="truncate") as other:
        other["key"] = Unwanted()
    assert has_entry("images", "key") and read_entry("images", "key") is None


def test_reading_creates_nothing(cache):
    assert not has_entry("images", "key") and read_entry("images", "key") is None
    assert not cache.exists()


def test_a_damaged_entry_is_missing(cache):
    write_entry("images", "key", b"x" * 100_000)
    next(cache.rglob("*.val")).write_bytes(b"y" * 100_004)
    assert read_entry("images", "key") is None


def test_a_deleted_section_starts_again(cache):
    write_entry("images", "old", b"1")
    shutil.rmtree(cache)
    assert write_entry("images", "new", b"2")
    assert (read_entry("images", "old"), read_entry("images", "new")) == (None, b"2")


def test_a_damaged_database_starts_again(cache):
    (cache / "images").mkdir(parents=True)
    (cache / "images" / "cache.db").write_bytes(b"junk" * 1000)
    assert read_entry("images", "key") is None
    assert [write_entry("images", "key", b"1") for _ in range(2)] == [False, True]
