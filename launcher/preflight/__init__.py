"""Resolves a request into a job, and checks the job's inputs and hosts."""
