"""Tables: reading and writing them, choosing their inputs, and splitting their examples."""
