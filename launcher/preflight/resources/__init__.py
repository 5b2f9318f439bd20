"""Checks a job against the hosts, the hardware and the time that it has."""
