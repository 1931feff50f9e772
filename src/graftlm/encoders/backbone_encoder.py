"""What the image and audio encoders share: a backbone, and the record of which one it was."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.core.pretrained import Reference
from graftlm.encoders.backbone import Backbone
from graftlm.encoders.base import Encoder
from graftlm.encoders.blocks import apply_to_rows, mlp
from graftlm.errors import GraftError


class BackboneEncoder(Encoder):
    class Options(Settings):
        model: str
        """The pretrained encoder: a name on the Hugging Face Hub, or a folder."""
        revision: str | None = None
        """Its branch, tag or commit."""
        tune: bool = False
        """Whether its weights train too. Then its outputs cannot be cached."""

    def make_backbone(self, reference: Reference) -> Backbone:
        raise NotImplementedError

    def check(self) -> None:
        Reference(self.options.model, self.options.revision).pinned()

    def build(self, width: int) -> None:
        asked = [self.options.model, self.options.revision]
        record = self.stats.get("backbone", {})
        if record.get("asked") == asked:
            self.backbone = self.make_backbone(Reference(record["name"], record["revision"]))
        else:
            self.backbone = self.make_backbone(Reference(*asked)).to(self.device)
            pinned, features = self.backbone.reference, self.backbone.feature_shape()[-1]
            record = {"asked": asked, "name": pinned.name, "revision": pinned.revision, "width": features}
            self.stats = self.stats | {"backbone": record}
        self.mlp = nn.Sequential(nn.LayerNorm(record["width"]), *mlp(record["width"], width))

    def project(self, items: Sequence[Any]) -> list[Tensor]:
        """Each item's features after the MLP, [S_i, width]."""
        features = self.backbone(items)
        if features[0].shape[-1] != self.stats["backbone"]["width"]:
            raise GraftError(
                f"The encoder {self.backbone.source.name!r} is not the one that this model was trained with. "
                "Put the original back, or train again."
            )
        return apply_to_rows(self.mlp, [self.standardise(row) for row in features])

    def standardise(self, features: Tensor) -> Tensor:
        return features
