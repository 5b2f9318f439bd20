"""Follows a script that trains with Lightning."""
