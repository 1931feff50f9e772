"""The input kinds, one file each. Importing a file registers its kind."""

from graftlm.encoders import audio, image, label, number, series, text, vector

__all__ = ["audio", "image", "label", "number", "series", "text", "vector"]
