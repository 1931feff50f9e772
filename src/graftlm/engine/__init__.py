"""Fast decoding for methods that are the LM after a source: continuous batching, search on the device, fast steps."""
