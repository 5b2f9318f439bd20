"""A user's accelerate config: what it says about the job, and what `accelerate launch` would give the script."""
