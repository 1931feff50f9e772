import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from media_samples import built, encode, noise, tone
from tiny_encoders import AUDIO_FAMILIES, IMAGE_FAMILIES

from graftlm.core.errors import GraftError
from graftlm.encoders.audio import AudioEncoder, _shortened
from graftlm.encoders.backbone import Backbone
from graftlm.encoders.image import ImageBackbone, ImageEncoder
from graftlm.encoders.text import TextEncoder

FAMILIES = (*IMAGE_FAMILIES, "clip", *AUDIO_FAMILIES)


@pytest.fixture
def make(tiny_encoder, origin):
    def make(family, cells=None, **options):
        options = {"model": tiny_encoder(family)} | options
        if family in AUDIO_FAMILIES:
            return built(AudioEncoder, cells or [tone(1), tone(5, 900), tone(0.001)], origin, **options)
        strips = [noise(size=(1, 1)), noise(size=(9, 3)), noise(size=(2000, 1))]
        return built(ImageEncoder, cells or [noise(0), [noise(1), noise(2)], *strips], origin, **options)

    return make


def assert_equal(left, right):
    torch.testing.assert_close(left, right, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_features_do_not_depend_on_the_batch(family, make):
    encoder, values = make(family, tune=True)  # so that nothing is cached
    rows = encode(encoder.train(), values).rows()
    for value, row in zip(values, rows, strict=True):
        assert_equal(encode(encoder, [value]).states[0], row)
    assert encoder.expected_vector_count(values) == pytest.approx(np.mean([len(row) for row in rows]), rel=0.15)


@pytest.mark.parametrize("family", ["dinov2", "whisper"])
def test_cached_features_equal_fresh_ones_and_need_no_model(family, make, monkeypatch):
    encoder, values = make(family)
    random = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        encoder.prepare(values)
    assert torch.equal(random, torch.get_rng_state())
    assert not any(name.startswith("backbone") for name in encoder.state_dict())
    assert_equal(encoder.backbone.features(items(values)), make(family, tune=True)[0].backbone.features(items(values)))

    monkeypatch.setattr(Backbone, "loaded", None)
    again, _ = make(family)
    again.load_state_dict(encoder.state_dict())
    again.prepare(values)
    assert torch.equal(encode(again, values).states, encode(encoder, values).states)
    encode(again, values).states.sum().backward()


def items(values):
    return [item for value in values for item in getattr(value, "items", [value])]


@pytest.mark.parametrize(
    ("family", "tune"), [("dinov2", False), ("whisper", False), *((name, True) for name in FAMILIES)]
)
def test_an_export_stands_alone(family, tune, make, tiny_encoder, tmp_path):
    original = shutil.copytree(tiny_encoder(family), tmp_path / "original")
    encoder, values = make(family, model=str(original), tune=tune)
    if tune:
        before = encoder.backbone.features(items(values))[0]
        buffers = [buffer.clone() for buffer in encoder.buffers()]
        encode(encoder.train(), values).states.square().mean().backward()
        torch.optim.Adam(encoder.parameters(), lr=0.01).step()
        assert not torch.allclose(before, encoder.backbone.features(items(values))[0], atol=1e-3)
        assert_equal(list(encoder.buffers()), buffers)
    encoder.backbone.export(tmp_path / "stored", weights=False)
    assert not (tmp_path / "stored").exists()
    encoder.backbone.export(tmp_path / "stored", weights=True)
    assert {path.suffix for path in (tmp_path / "stored").iterdir()} == {".json", ".safetensors"}
    expected = encode(encoder, values).states
    shutil.rmtree(original)

    loaded = type(encoder)(encoder.options)
    loaded.stats, loaded.stored = json.loads(json.dumps(encoder.stats)), tmp_path / "stored"
    loaded.build(12)
    weights = {name: weight for name, weight in encoder.state_dict().items() if not name.startswith("backbone")}
    loaded.load_state_dict(weights, strict=False)
    assert_equal(encode(loaded, values).states, expected)


def test_the_order_of_images_matters(make):
    encoder, values = make("dinov2", [[noise(0), noise(1)], [noise(1), noise(0)]], grid=2)
    states = encode(encoder, values).states
    assert states.shape == (2, 10, 12)
    assert not torch.allclose(states[0, :5], states[1, 5:], atol=1e-3)


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_grid_0_gives_one_vector(family, make):
    encoder, values = make(family, [noise()], grid=0)
    assert encode(encoder, values).states.shape == (1, 1, 12)


@pytest.mark.parametrize("family", AUDIO_FAMILIES)
def test_sound_after_second_30_counts(family, make):
    encoder, values = make(family, [tone(40), np.concatenate([tone(31), tone(9, 2000)])])
    first, second = encode(encoder, values).rows()
    assert len(first) == 64
    assert_equal(first[:32], second[:32])
    assert not torch.allclose(first[-8:], second[-8:], atol=1e-3)


def test_a_shortened_whisper_equals_one_built_short(make):
    encoder = make("whisper")[0].backbone.loaded().network
    config = type(encoder.config).from_dict(encoder.config.to_dict() | {"max_source_positions": 100})
    plain = type(encoder)(config).eval()
    plain.load_state_dict(encoder.state_dict() | {"embed_positions.weight": encoder.embed_positions.weight[:100]})
    mel = torch.randn(1, 80, 200)
    assert_equal(_shortened(encoder, 100)(mel).last_hidden_state, plain(mel).last_hidden_state)
    assert encoder.config.max_source_positions == 1500


def test_a_replaced_image_or_model_is_encoded_again(make, tiny_encoder, origin, monkeypatch):
    model = shutil.copytree(tiny_encoder("vit"), origin.folder / "model")
    encoded, preprocess = [], ImageBackbone.preprocess
    monkeypatch.setattr(ImageBackbone, "preprocess", lambda *args: encoded.append(args[2]) or preprocess(*args))

    def count(**options):
        encoder, values = make("vit", ["a.bmp", "a.bmp"], model=str(model), **options)
        encoded.clear()
        encoder.prepare(values)
        return len(encoded)

    path = origin.folder / "a.bmp"
    noise(0).save(path)
    assert [count(), count(), count(grid=2)] == [1, 0, 1]
    stamp = path.stat()
    noise(1).save(path)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert count() == 1
    os.utime(model / "model.safetensors", (0, 0))
    assert count() == 1


def test_damaged_entries_are_computed_again(make, cache):
    encoder, values = make("vit")
    expected = encode(encoder, values).states
    for entry in filter(Path.is_file, cache.rglob("*")):
        entry.write_bytes(entry.read_bytes()[:-4] + b"junk")
    assert_equal(encode(encoder, values).states, expected)


def test_an_unwritable_cache_warns_once_and_encodes_once(make, cache, capsys, monkeypatch):
    cache.write_text("a file where the folder should be")
    encoder, values = make("vit")
    encoder.prepare(values)
    monkeypatch.setattr(ImageBackbone, "encode", None)
    assert encode(encoder, values).states.isfinite().all()
    assert capsys.readouterr().err.count("GRAFTLM_CACHE") == 1


@pytest.mark.parametrize(("family", "wrong"), [("vit", "bert"), ("vit", "whisper"), ("whisper", "resnet")])
def test_an_unsuitable_model_is_refused(family, wrong, make, tiny_encoder):
    with pytest.raises(GraftError, match=f"cannot encode .* a {wrong} model"):
        make(family, model=tiny_encoder(wrong))


def test_missing_weights_are_never_left_random(make, tiny_encoder, tmp_path):
    config = shutil.copytree(tiny_encoder("vit"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(GraftError, match="lack the weight"):
        make("vit", model=str(config.parent))


@pytest.mark.parametrize(("encoder_class", "cell"), [(ImageEncoder, noise()), (AudioEncoder, tone())])
def test_inspecting_needs_no_model(encoder_class, cell, origin):
    encoder = encoder_class(encoder_class.Options(model="no such model"))
    values = [encoder.parse(cell, origin)]
    encoder.stats = encoder.fit(values)
    assert json.loads(json.dumps(encoder.describe(values))) and encoder.expected_vector_count(values) > 0


@pytest.mark.parametrize("tune", [False, True])
def test_text_goes_in_windows_and_survives_export(tune, tiny_encoder, tmp_path):
    texts = ["ab", "a " * 70 + "b", "a " * 70 + "c", "\0"]
    encoder, _ = built(TextEncoder, [], None, model=tiny_encoder("bert"), tune=tune)
    encoder.prepare(texts)
    rows = encode(encoder.train(), texts).rows()
    assert [len(row) for row in rows] == [4, 71 + 3 * 2, 71 + 3 * 2, 2]
    assert not torch.allclose(rows[1], rows[2])

    encoder.pretrained.backbone.export(tmp_path / "stored", weights=True)
    loaded = TextEncoder(TextEncoder.Options(model="gone", tune=tune))
    loaded.stored = tmp_path / "stored"
    loaded.build(12)
    loaded.pretrained.projection.load_state_dict(encoder.pretrained.projection.state_dict())
    assert_equal([encode(loaded, [text]).states[0] for text in texts], rows)


def test_image_features_are_scaled_by_the_training_images(tiny_encoder, origin):
    encoder = ImageEncoder(ImageEncoder.Options(model=tiny_encoder("dinov2")))
    encoder.build(8)
    values = [encoder.parse(noise(seed), origin) for seed in range(20)]
    encoder.calibrate(values)
    scaled = torch.stack(
        [encoder.standardise(row) for row in encoder.backbone.features([value.items[0] for value in values])]
    )
    assert scaled.mean(0).abs().max() < 1e-3
    assert 0.5 < scaled.std() < 1.1
