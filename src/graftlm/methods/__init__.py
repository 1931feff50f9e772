"""The ways of conditioning an LM, one file each. Importing a file registers its method."""

from graftlm.methods import prefix, psa, shallow_fusion

__all__ = ["prefix", "psa", "shallow_fusion"]
