"""Runs a job on Slurm."""
