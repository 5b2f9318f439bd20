"""Keeps a live run's store up to date, and joins nodes that share no folder to the supervisor."""
