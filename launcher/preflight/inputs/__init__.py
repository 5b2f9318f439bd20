"""Finds and checks what a job reads: its data, its first weights and its checkpoints."""
