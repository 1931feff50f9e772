import json

import numpy as np
import pytest
import torch
from media_samples import built, encode

from graftlm.encoders.series import SeriesEncoder
from graftlm.encoders.vector import VectorEncoder
from graftlm.media.arrays import column_scales, parse_array


@pytest.mark.parametrize("array", [np.array([1.5, -2, 3e-3]), np.array([[1.5, np.nan], [3, 4]])])
def test_every_form_of_cell_gives_the_same_numbers(array, origin):
    np.save(origin.folder / "a.npy", array)
    cells = [array, array.tolist(), torch.tensor(array, requires_grad=True), "a.npy", origin.folder / "a.npy"]
    cells += [json.dumps(array.tolist()), str(array), repr(array), str(list(array.flat)) if array.ndim == 1 else array]
    cells += (
        ["1.5 -2 0.003", "1.5, -2, 3e-3", "1.5;-2;.003"] if array.ndim == 1 else ["1.5,NA\n3,4", "[[1.5,null],[3,4]]"]
    )
    values = [parse_array(cell, origin) for cell in cells]
    assert len({value.digest for value in values}) == 1
    for value in values:
        np.testing.assert_array_equal(value.load(), array)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.arange(2000.0)), "numbers are lost"),
        ("1,5 2,5", "not a list of numbers"),
        ("[[1, 2], [3]]", "differ in length"),
        ("[1, inf]", "infinite"),
        ("[]", "no numbers"),
        (["a"], "not an array"),
        (np.ones((2, 2, 2)), "Reshape"),
        ("gone.npy", "no file"),
        ("objects.npy", "more than numbers"),
    ],
)
def test_bad_cells(cell, message, origin):
    np.save(origin.folder / "objects.npy", np.array([{}, 1], dtype=object))
    with pytest.raises(ValueError, match=message):
        parse_array(cell, origin)


def test_scales_match_numpy_around_a_large_mean():
    table = np.random.default_rng(0).normal([1e9, 0, 0.1], [1, 5, 0], (50, 3))
    table[:9, 1] = np.nan
    scales = column_scales(np.split(table, [1, 7, 30]), 3)
    np.testing.assert_allclose(scales["mean"], np.nanmean(table, 0))
    np.testing.assert_allclose(scales["std"], [*np.nanstd(table, 0)[:2], 1], rtol=1e-6)


def test_the_odd_cell_is_refused_after_fit(origin):
    vectors, _ = built(VectorEncoder, [[1, 2], [1, 2, 3], [4, 5, 6]], origin)
    with pytest.raises(ValueError, match="2 numbers, but the column's have 3"):
        vectors.parse([1, 2], origin)
    with pytest.raises(ValueError, match="NaN"):
        vectors.parse([1, None, 3], origin)
    series, _ = built(SeriesEncoder, [np.ones((9, 2))], origin)
    with pytest.raises(ValueError, match="Transpose"):
        series.parse(np.ones((2, 9)), origin)


def test_a_set_gives_a_vector_for_each_member(origin):
    encoder, values = built(VectorEncoder, [np.ones((3, 5)), np.zeros(5)], origin)
    assert encode(encoder, values).mask.sum(1).tolist() == [3, 1]
    assert encoder.expected_vector_count(values) == 2


@pytest.mark.parametrize("encoder_class", [VectorEncoder, SeriesEncoder])
def test_batch_units_and_reloading_change_nothing(encoder_class, origin):
    cells = [np.random.default_rng(0).normal(size=(steps, 2)) for steps in (1, 7, 50, 60, 3001)]
    encoder, values = built(encoder_class, cells, origin)
    rows = encode(encoder, values).rows()
    for value, row in zip(values, rows, strict=True):
        torch.testing.assert_close(encode(encoder, [value]).states[0], row, atol=1e-5, rtol=0)

    other, scaled = built(encoder_class, [1e3 * cell + 1e9 for cell in cells], origin)
    loaded = encoder_class()
    loaded.stats = json.loads(json.dumps(other.stats))
    loaded.build(12)
    loaded.load_state_dict(encoder.state_dict())
    with torch.inference_mode():
        torch.testing.assert_close(encode(loaded.eval(), scaled).rows(), rows, atol=1e-4, rtol=0)
        with torch.autocast("cpu"):
            assert encode(loaded, scaled[:2]).states.isfinite().all()


def test_gaps_and_long_series(origin):
    cell = np.random.default_rng(0).normal(size=(32, 2))
    cell[:5, 0] = cell[:, 1] = np.nan
    encoder, values = built(SeriesEncoder, [cell], origin)
    encoded = encode(encoder, [*values, encoder.parse(np.ones((5000, 2)), origin)])
    assert encoded.states.isfinite().all()
    assert encoded.mask.sum(1).tolist() == [encoder.expected_vector_count(values), 65]


@pytest.mark.slow
def test_series_learn_which_channel_when_and_which_way(origin):
    random = np.random.default_rng(0)
    labels = random.integers(0, [3, 3, 2], (1200, 3))
    cells = [random.normal(size=(random.integers(40, 90), 3)) + random.normal(size=3) for _ in labels]
    for cell, (channel, third, up) in zip(cells, labels, strict=True):
        start = int((third + random.uniform(0.15, 0.7)) / 3 * len(cell))
        cell[start : start + 3, channel] += 5 if up else -5
    torch.manual_seed(0)
    encoder, values = built(SeriesEncoder, cells, origin, width=32, hidden=64)
    probe, targets = torch.nn.Linear(32, 9), torch.from_numpy(labels)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *probe.parameters()], lr=1e-3)

    def logits(rows):
        means = torch.stack([row.mean(0) for row in encode(encoder, [values[row] for row in rows]).rows()])
        return probe(means).view(-1, 3, 3)

    for _ in range(200):
        rows = random.integers(0, 1000, 16)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(rows), targets[rows]).backward()
        optimizer.step()
    assert (logits(range(1000, 1200)).argmax(1) == targets[1000:]).all(1).float().mean() > 0.8
