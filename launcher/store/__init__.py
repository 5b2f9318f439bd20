"""Formats on disk: run folders, token files and checkpoints."""
