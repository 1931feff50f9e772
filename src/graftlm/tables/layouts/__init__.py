"""Turns a file's rows into those of examples. Each layout is one file here, and is listed in `shaping.LAYOUTS`."""
