"""Measures the hardware, and computes the reference that backends are held to."""
