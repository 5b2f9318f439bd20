"""Serves one ssh session on the machine that `--on` names."""
