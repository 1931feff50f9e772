"""The models that say whether evidence supports a claim. A new one is one file here, as `base.TextJudge` shows."""
