"""Holds the classes that every scheduler is made from."""
