"""Tensor building blocks that know no LM family."""
