"""Renders a job's config, start script and environment."""
