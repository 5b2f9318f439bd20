"""From options to a run folder that is ready to start."""
