"""Looks at machines, and starts and supervises processes on them."""
