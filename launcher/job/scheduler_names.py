"""Lists the values of `--launcher` without importing the schedulers, which `--help` has no time for."""

import os

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "schedulers")
# Help and messages name these first, in this order.
_USUAL = ("local", "ssh", "slurm", "kubernetes")


def scheduler_names() -> list[str]:
    """Return the name of each module and package in `schedulers/`, apart from `base`."""
    found = {entry.removesuffix(".py") for entry in os.listdir(_FOLDER)} - {"base", *_USUAL}
    return [*_USUAL, *sorted(name for name in found if name.isidentifier() and not name.startswith("_"))]
