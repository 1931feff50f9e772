"""The input kind for images, which go through a pretrained vision model."""

import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.encoders.backbone import Backbone, BackboneBatch, BackboneEncoder, Loaded
from graftlm.encoders.base import encoders
from graftlm.encoders.layers import averaging, min_mean_max, small_embedding
from graftlm.media.pictures import Picture, Pictures, parse_pictures

DEFAULT_MODEL = "facebook/dinov2-small"
USUAL_PATCHES = 256  # For estimates: how many patches an encoder cuts an image into.
CALIBRATION_IMAGES = 500
PREVIEW_PIXELS = 256
MAX_ASPECT = 16  # Preprocessors scale the short side up, which for a thin strip would take gigabytes.


class ImageBackbone(Backbone):
    """The features are the class token, if there is one, and the last feature map averaged to `grid` x `grid`."""

    what, example, input_names = "images", DEFAULT_MODEL, ("pixel_values",)

    def load(self, config: Any) -> Loaded:
        # The top-level name asks for torchvision in some versions, even for the PIL backend.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        if config.model_type == "vit_mae":
            raise self.unsuitable("it hides and shuffles patches at random")
        network = self.load_weights(getattr(config, "vision_config", config))  # CLIP and SigLIP have a text half.
        return Loaded(network, self.source.load(AutoImageProcessor, backend="pil"))

    def blank(self) -> Picture:
        return parse_pictures(np.zeros((32, 32, 3), np.uint8), Origin()).items[0]

    def preprocess(self, loaded: Loaded, item: Picture) -> Tensor:
        return self.pixels(loaded, item.load())

    def pixels(self, loaded: Loaded, image: Image.Image) -> Tensor:
        """Returns [1, 3, H, W]."""
        longest = MAX_ASPECT * min(image.size)
        if max(image.size) > longest:
            image = image.resize((min(image.width, longest), min(image.height, longest)))
        # The preprocessor's guess of the channel axis is wrong for an image that is 1 or 3 pixels high.
        images = [np.asarray(image).transpose(2, 0, 1)]
        features = loaded.preprocessor(images=images, input_data_format="channels_first", return_tensors="pt")
        return features["pixel_values"]

    def encode(self, network: Any, inputs: Iterable[Tensor]) -> list[Tensor]:
        pixels = list(inputs)
        batches = [torch.cat(pixels)] if len({image.shape for image in pixels}) == 1 else pixels
        return [row for batch in batches for row in self._features(network, batch)]

    def _features(self, network: Any, pixels: Tensor) -> Tensor:
        states = network(pixel_values=pixels.to(network.dtype)).last_hidden_state
        if states.ndim == 4:  # A convolutional network gives [B, D, H, W].
            cells = states.permute(0, 2, 3, 1)
            leading = cells[:, 0, :0]
        else:
            rows, columns = _patch_grid(network.config, pixels, states.shape[1])
            extra = states.shape[1] - rows * columns  # These are the class token and any registers.
            leading, cells = states[:, : min(extra, 1)], states[:, extra:].unflatten(1, (rows, columns))
        grid = self.settings["grid"] or (0 if leading.shape[1] else 1)
        down, across = (averaging(length, grid, cells) for length in cells.shape[1:3])
        pooled = torch.einsum("ih,bhjd->bijd", down, torch.einsum("jw,bhwd->bhjd", across, cells))
        return torch.cat([leading, pooled.flatten(1, 2)], dim=1)


def _patch_grid(config: Any, pixels: Tensor, tokens: int) -> tuple[int, int]:
    patch = getattr(config, "patch_size", None)
    if isinstance(patch, int):
        rows, columns = pixels.shape[2] // patch, pixels.shape[3] // patch
        if rows * columns <= tokens:
            return rows, columns
    return math.isqrt(tokens), math.isqrt(tokens)  # Swin merges patches on the way.


def _thumbnail(original: Image.Image) -> bytes:
    image, file = original.copy(), io.BytesIO()
    image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


class VisualEncoder(BackboneEncoder):
    """The base of images and videos, whose pictures go through an `ImageBackbone` or through the LM's own tower."""

    class Options(BackboneEncoder.Options):
        model: str = DEFAULT_MODEL
        read: bool | None = None
        """Whether the LM reads the pictures through its own tower. By default it does if it has one."""
        tokens: int | None = Field(default=None, ge=1)
        """About how many tokens that tower makes of a picture. Fewer are faster, and see less."""

    tower_sense = "image"

    def build(self, width: int) -> None:
        super().build(width)
        shape = self.options.grid**2 + 1, self.stats["backbone"]["width"]
        self.mean, self.std = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def fit_scales(self, features: Tensor) -> None:
        """Takes [pictures, S, D]. Pictures of one sort share most features, which would hide what differs."""
        variance = features.var(0, correction=0)
        self.mean[: len(variance)] = features.mean(0)
        if variance.any():  # Among few images, a feature may happen to be nearly constant.
            self.std[: len(variance)] = (variance + 0.1 * variance.mean()).sqrt()

    def standardise(self, features: Tensor) -> Tensor:
        """Turns the features of a picture [S, D], or of a video's frames [F, S, D], into scaled rows of D."""
        count = features.shape[-2]
        return ((features - self.mean[:count]) / self.std[:count]).flatten(0, -2)

    def preview_for_pages(self, value: Any) -> dict[str, Any]:
        return {"images": [_thumbnail(item.load()) for item in self.items_for_tower(value)]}


@encoders.register("image")
class ImageEncoder(VisualEncoder):
    class Options(VisualEncoder.Options):
        grid: int = Field(default=3, ge=0, le=32)
        """Each image gives grid x grid vectors besides its class token. With 0, it gives one vector."""
        max_images: int = Field(default=16, ge=1)
        """The most images in one cell."""

    backbone_class, backbone_options, media_type = ImageBackbone, {"grid"}, "image/*"

    def items_for_tower(self, value: Pictures) -> Sequence[Picture]:
        return value.items

    def parse(self, cell: Any, origin: Origin) -> Pictures:
        return parse_pictures(cell, origin, self.options.max_images)

    def json_schema(self) -> dict[str, Any]:
        one = super().json_schema()
        return one | {"type": ["string", "array"], "items": one, "maxItems": self.options.max_images}

    def describe(self, values: Sequence[Pictures]) -> dict[str, Any]:
        sizes = {item.digest: item.size for value in values for item in value.items}
        return {
            "model": self.options.model,
            "images": len(sizes),
            "images_per_cell": min_mean_max([len(value.items) for value in values]),
            "width": min_mean_max([width for width, _ in sizes.values()]),
            "height": min_mean_max([height for _, height in sizes.values()]),
            "encoder_tokens": len(sizes) * USUAL_PATCHES,
        }

    def expected_vector_count(self, values: Sequence[Pictures]) -> float:
        return round(min_mean_max([len(value.items) for value in values])["mean"] * (self.options.grid**2 + 1), 2)

    def build(self, width: int) -> None:
        super().build(width)
        self.place = small_embedding(self.options.grid**2 + 1, width)
        self.index = small_embedding(self.options.max_images, width)

    def prepare(self, values: Sequence[Pictures]) -> None:
        self.backbone.prepare([item for value in values for item in value.items])

    def calibrate(self, values: Sequence[Pictures]) -> None:
        if self.options.tune:
            return
        items = list({item.digest: item for value in values for item in value.items}.values())
        self.fit_scales(torch.stack(self.backbone.features(items[:: math.ceil(len(items) / CALIBRATION_IMAGES)])))

    def collate_column(self, values: Sequence[Pictures]) -> tuple[BackboneBatch, list[int]]:
        images = self.backbone.collate([item for value in values for item in value.items])
        return images, [len(value.items) for value in values]

    def forward(self, batch: tuple[BackboneBatch, list[int]]) -> Encoded:
        images, counts = batch
        states = torch.stack(self.project(self.backbone(images)))  # [images, S, D]
        index = torch.tensor([i for count in counts for i in range(count)], device=self.device)
        places = torch.arange(states.shape[1], device=self.device)
        states = states + self.place(places) + self.index(index)[:, None]
        return Encoded.pad([cell.flatten(0, 1) for cell in states.split(counts)])
