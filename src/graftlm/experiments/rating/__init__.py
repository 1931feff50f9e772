"""Blind ratings of several systems' texts by people."""
