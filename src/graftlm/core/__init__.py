"""Types and small tools that every layer shares.

Shapes use one legend: B examples, G an example's beams or samples, N all rows, S source length,
T target length, M target tokens in a batch, D width, H heads, Dh head width, V vocabulary.
Masks are boolean, and True is a real position.
"""
