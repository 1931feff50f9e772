"""The ways of stepping a model. Each is a `ModelRunner`, and `backend.py` chooses among them."""
