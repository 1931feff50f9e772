"""Makes a table of a few rows count as large."""

from contextlib import contextmanager

import pytest

from graftlm.engine import table_job
from graftlm.tables import table
from graftlm.tables.io import first_pass as profile
from graftlm.tables.io.binary import parquet


@contextmanager
def in_chunks(size=32, large_above=40):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profile, "SAMPLE", large_above)
        patch.setattr(table, "CHUNK_ROWS", size)
        # These differ from the chunks' size, so that nothing can rely on their edges meeting.
        patch.setattr(parquet, "CHUNK_ROWS", size + 1)
        patch.setattr(table_job, "CHUNK_ROWS", size + 2)
        yield patch
