"""The C kernel: its sources, how it is built, and its interface."""
