"""Turns a Job into config files, a command and an environment."""
