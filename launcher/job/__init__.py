"""Defines the Job and its options, and reads the sources that set them."""
