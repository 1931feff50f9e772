"""The verdict on a text: its score, and the reasons to read it."""
