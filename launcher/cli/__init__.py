"""Holds the commands and all terminal output."""
