"""Implements the kinds of parallelism that lie inside the model, and so are the same under every backend."""
