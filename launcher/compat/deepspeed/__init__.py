"""Reads a user's own DeepSpeed config, checks it, and lays it over the rendered one."""
