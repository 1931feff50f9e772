"""Compares methods on one split and budget, beside two floors: a model without inputs, and the nearest row."""
