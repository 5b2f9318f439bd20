"""Runs a miniature of a job, and judges the result."""
