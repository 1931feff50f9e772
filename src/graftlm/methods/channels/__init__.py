"""Channel models, one file each: how likely a row's inputs are, given a text."""
