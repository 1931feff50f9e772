"""Finds, reads and writes the files of tables."""
