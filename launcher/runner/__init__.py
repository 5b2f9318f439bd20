"""Writes a checked job into its run folder, launches it, and recovers it."""
