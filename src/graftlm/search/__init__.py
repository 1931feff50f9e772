"""Choosing tokens: what a decoder must offer, the one search that every method uses, and the rules on its tokens."""
