"""Reads, writes and prunes the built-in trainer's checkpoints."""
