"""Holds the code that runs on a rank. Nothing outside this package imports torch."""
