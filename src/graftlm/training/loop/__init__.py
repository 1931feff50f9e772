"""The loop that updates weights, for any objective."""
