"""Runs a job on Kubernetes."""
