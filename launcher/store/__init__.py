"""Reads and writes what is kept on disk: run folders, checkpoints and Hugging Face's models.

A script's ranks load some of these modules under another package name. Those import one another relatively, and
otherwise import only the standard library.
"""
