"""The Decoder interface, and search over it."""
