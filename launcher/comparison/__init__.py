"""Runs variants of one job, and compares them."""
