"""Reaches the agents that run a job's processes on other hosts and in containers."""
