"""The judges on a GPU. Their results on the CPU are the reference."""

import pytest
import torch
from media_samples import noise
from tiny_judges import NLI, save_judge

from graftlm.core.pretrained import Reference
from graftlm.media.pictures import parse_pictures
from graftlm.verdict.judges import classifier, pictures
from graftlm.verdict.judges.base import Pair


@pytest.mark.slow
@pytest.mark.also_on_mps
@pytest.mark.parametrize("family", ["deberta", "roberta", "t5", "siglip"])
def test_a_judge_gives_the_same_on_a_device(family, device, tmp_path, origin, monkeypatch):
    reference = Reference(save_judge(tmp_path / "minicheck", family, NLI))
    module, load = (pictures, pictures.PictureJudge) if family == "siglip" else (classifier, classifier.Classifier)
    evidence = parse_pictures(noise(), origin).items[0] if family == "siglip" else "Ann has 3 cats. " * 12
    pairs = [Pair(evidence, "It is red."), Pair(evidence, "Ann has a dog and a cat.")]
    assert all(load(reference, torch.device(device))(pairs))  # This is in the device's own precision.
    monkeypatch.setattr(module, "fast_dtype", lambda device: torch.float32)
    on_device, on_cpu = (load(reference, torch.device(name)) for name in (device, "cpu"))
    assert on_device.model.device.type == device
    for found, expected in zip(on_device(pairs), on_cpu(pairs), strict=True):
        assert found.supported == pytest.approx(expected.supported, abs=1e-3)
