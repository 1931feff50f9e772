"""The models that say whether evidence supports a claim."""
