"""The commands, and all terminal output."""
