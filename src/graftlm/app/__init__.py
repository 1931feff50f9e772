"""`graftlm app`: from a sheet to approved texts, in a browser.

Three processes share the workspace's database, and tell each other everything through it. The server answers the
browser and imports no torch. The worker holds the model and writes. A third process lives for one training run.
"""
