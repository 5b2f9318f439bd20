"""Rehearses a job at full size without a GPU, judges whether it fits, and searches for settings that do."""
