"""Runs a job on Kubernetes."""

from launcher.job.options import OPTIONS

# Any of these options chooses Kubernetes, since no other scheduler takes them.
OWN_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.section == "Kubernetes")
SUBMISSION_OPTIONS = (*OWN_OPTIONS, "name", "cpus", "memory", "wait")
