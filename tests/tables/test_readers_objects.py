import numpy as np
import pytest

from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table


def test_dicts_are_copied_and_a_table_is_not():
    rows = [{"a": 1}, {"b": "NA"}]
    table = read_table(rows)
    assert (table.columns, table.rows) == (["a", "b"], rows)
    assert table.rows[0] is not rows[0]


@pytest.mark.parametrize("data", [[], ["text"], {"a": 1}, 7, None])
def test_other_objects_are_refused(data):
    with pytest.raises(GraftError):
        read_table(data)


def test_dataframe():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "id": ["007", "NA"],
            "count": pd.array([2**60 + 1, None], dtype="Int64"),
            "price": np.array([59.9, np.nan], dtype="float32"),
            "day": pd.to_datetime(["2024-01-02", None]),
        }
    )
    first, second = read_table(frame.set_index("id")).rows
    assert first == {"id": "007", "count": 2**60 + 1, "price": 59.9, "day": pd.Timestamp("2024-01-02")}
    assert second == {"id": "NA", "count": None, "price": None, "day": None}


def test_dataset_and_its_parquet_file_stay_undecoded(tmp_path):
    datasets = pytest.importorskip("datasets")
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = datasets.Features(photo=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    cells = {"photo": [{"bytes": b"raw", "path": None}, {"bytes": None, "path": "a.jpg"}], "label": [1, -1]}
    arrow = pa.table(cells, schema=features.arrow_schema)
    data = datasets.Dataset(arrow)
    rows = [{"photo": b"raw", "label": "dog"}, {"photo": "a.jpg", "label": None}]
    assert read_table(data.select([1, 0])).rows == rows[::-1]
    pq.write_table(arrow, tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").rows == rows
    with pytest.raises(GraftError, match=r"data\['train'\]"):
        read_table(datasets.DatasetDict(train=data))
