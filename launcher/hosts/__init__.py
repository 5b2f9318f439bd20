"""Collects facts about a host, and judges them against a job."""
