"""Reads Hugging Face's model folders, here and on the hub."""
