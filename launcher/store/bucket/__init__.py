"""Keeps a run in a prefix of a bucket, and brings it back onto a disk."""
