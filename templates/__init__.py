"""Jinja templates for the rendered files."""
