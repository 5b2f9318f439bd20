"""Saves and restores the built-in trainer's state."""
