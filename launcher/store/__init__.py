"""Formats on disk: run folders, token files and checkpoints.

A script's ranks load some of these modules under another package name. Those import one another relatively, and
otherwise import only the standard library.
"""
