"""Reads and writes the binary formats. Their libraries are large, so each module is imported at its first use."""
