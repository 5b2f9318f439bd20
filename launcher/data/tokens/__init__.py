"""Finds and reads token files."""
