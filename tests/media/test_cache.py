import shutil

from graftlm.media.cache import has_entry, read_entry, write_entry


def test_reading_creates_nothing(cache):
    assert not has_entry("images", "key") and read_entry("images", "key") is None
    assert not cache.exists()


def test_a_damaged_entry_is_missing(cache):
    write_entry("images", "key", b"x" * 100)
    (cache / "images" / "ke" / "key").write_bytes(b"y" * 104)
    assert has_entry("images", "key") and read_entry("images", "key") is None


def test_a_deleted_cache_starts_again(cache):
    write_entry("images", "old", b"1")
    shutil.rmtree(cache)
    assert write_entry("images", "new", b"2")
    assert (read_entry("images", "old"), read_entry("images", "new")) == (None, b"2")
