"""Reads a user's accelerate config, and gives the script what `accelerate launch` would have given it."""
