"""Cells as pictures, sounds and arrays of numbers. Nothing here imports torch."""
