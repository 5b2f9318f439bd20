"""The Job, its sources and its rules."""
