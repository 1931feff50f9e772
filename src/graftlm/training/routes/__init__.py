"""The ways to a writer: a small graft, a large LM with examples or lightly tuned, and a graft that a teacher taught."""
