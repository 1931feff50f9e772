"""The ways of conditioning an LM, one file each. Importing a file registers its method."""

from graftlm.methods import (
    cold_fusion,
    context_attention,
    deep_fusion,
    multi_input,
    noisy_channel,
    prefix,
    psa,
    repr_transformer,
    shallow_fusion,
    simple_fusion,
    transformer,
    zero_shot,
)

__all__ = [
    "cold_fusion",
    "context_attention",
    "deep_fusion",
    "multi_input",
    "noisy_channel",
    "prefix",
    "psa",
    "repr_transformer",
    "shallow_fusion",
    "simple_fusion",
    "transformer",
    "zero_shot",
]
