"""Reads Megatron's flags. `programs/megatron_flags.py` writes them."""
