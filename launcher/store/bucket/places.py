"""Spells a path so that it keeps its meaning when the run and its project lie elsewhere."""

import os
from pathlib import Path

from launcher.problems import Refusal
from launcher.store.code.saved import SavedCode
from launcher.store.objects import is_inner_name


class Places:
    """A place is `run:PATH`, `project:PATH`, or an absolute path."""

    def __init__(self, run: Path) -> None:
        code = SavedCode.of(run)
        self.run = Path(os.path.abspath(run))
        self._roots = {"run": self.run} | ({"project": Path(code.root)} if code else {})

    def of(self, path: Path) -> str:
        real = path.parent.resolve() / path.name
        roots = [(root.resolve(), name) for name, root in self._roots.items() if real.is_relative_to(root.resolve())]
        if not roots:
            # A link within the project travels as a link.
            return str(real if any(map(path.is_relative_to, self._roots.values())) else path)
        root, name = max(roots)
        return f"{name}:{real.relative_to(root)}"

    def path(self, place: str) -> Path:
        if place.startswith("/"):
            return Path(place)
        name, _, inner = place.partition(":")
        if name not in self._roots or not (inner == "." or is_inner_name(inner)):
            raise Refusal(f"The store names the place {place}, which this run does not have.")
        return self._roots[name] / inner

    def path_in_run(self, place: str, folder: str) -> Path:
        """Return the path for a copy that is only read, and so keeps all that it has inside the run folder."""
        if place.startswith("run:"):
            return self.path(place)
        if folder == "results" and place.startswith("project:"):
            return self.run / folder / self.path(place).relative_to(self._roots["project"])
        return self.run / folder / (Path(place.removeprefix("project:")).name or "project")
