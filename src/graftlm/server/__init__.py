"""`graftlm serve`: models behind HTTP."""
