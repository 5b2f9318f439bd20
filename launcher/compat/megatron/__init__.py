"""Reads and writes Megatron's flags."""
