"""Types and small tools that every layer shares.

Shapes use one legend: B examples, N rows (examples times their beams or references), S source length,
T target length, M target tokens in a batch, D width, H heads, Dh head width, V vocabulary.
Masks are boolean, and True is a real position.
"""
