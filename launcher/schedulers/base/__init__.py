"""Holds the base classes of the schedulers."""
