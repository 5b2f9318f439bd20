"""Keeps a script's reports, and the seals of its checkpoints."""
