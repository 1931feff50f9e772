"""Typed settings. Each default is stated here once, and nothing here imports torch."""
