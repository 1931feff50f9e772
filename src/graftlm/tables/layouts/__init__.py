"""The ways in which a file's rows differ from examples. Each is one file here, and is listed in `shaping.LAYOUTS`."""
