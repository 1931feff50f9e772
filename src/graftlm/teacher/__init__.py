"""A model that writes the texts from which a smaller one learns."""
