"""Reads the value of `--save-every`. A script's ranks load this module too."""

from typing import NamedTuple


class SaveInterval(NamedTuple):
    """Says how often to save, in steps or in seconds. At most one of the two is set, and 0 means never."""

    steps: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, save_every: int | str) -> "SaveInterval":
        """Parse a job's `save_every`, which is a number of steps or a time such as "1800s"."""
        if isinstance(save_every, str):
            return cls(seconds=float(save_every.removesuffix("s")))
        return cls(steps=save_every)

    def is_due_at(self, step: int) -> bool:
        return self.steps > 0 and step % self.steps == 0

    def is_due_after(self, seconds: float) -> bool:
        return 0 < self.seconds <= seconds
