"""Reads and writes `profile/summary.json`, which says where the time of the profiled steps went."""

import json
from pathlib import Path
from typing import NamedTuple, Self

from launcher.migrations import Format
from launcher.problems import Refusal
from launcher.store.files import write_json

PARTS = {
    "products": "matrix products",
    "attention": "attention",
    "messages": "messages",
    "data": "waiting for data",
    "rest": "the rest",
}
PROFILE_SUMMARY = "summary.json"


class RankProfile(NamedTuple):
    rank: int
    # The time that a mean step spends on each of PARTS.
    seconds: dict[str, float]

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    def share(self, part: str) -> float:
        return self.seconds[part] / self.step_s


class Profile(NamedTuple):
    first_step: int
    last_step: int
    ranks: list[RankProfile]

    @property
    def steps(self) -> str:
        if self.first_step == self.last_step:
            return f"step {self.first_step}"
        return f"steps {self.first_step} to {self.last_step}"

    def write(self, folder: Path) -> None:
        ranks = [rank._asdict() for rank in self.ranks]
        write_json(folder / PROFILE_SUMMARY, {"format": Format.PROFILE.version, **self._asdict(), "ranks": ranks})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / PROFILE_SUMMARY
        if not path.exists():
            return None
        try:
            document = json.loads(path.read_bytes())
            Format.PROFILE.require(document["format"], path)
            ranks = [
                RankProfile(rank["rank"], {part: float(rank["seconds"][part]) for part in PARTS})
                for rank in document["ranks"]
            ]
            return cls(document["first_step"], document["last_step"], ranks)
        except (ValueError, KeyError, TypeError):
            raise Refusal(f"{path} is not as gptlaunch wrote it. Remove it.") from None

    def describe(self) -> list[str]:
        lines = []
        for rank in self.ranks:
            shares = ", ".join(f"{label} {rank.share(part):.0%}" for part, label in PARTS.items())
            lines.append(f"profile of {self.steps} on rank {rank.rank}, {rank.step_s:.3g} s a step: {shares}")
        return lines
