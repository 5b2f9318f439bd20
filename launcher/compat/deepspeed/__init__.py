"""A user's own DeepSpeed config: reading it, checking it, and laying it over the rendered one."""
