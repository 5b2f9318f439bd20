"""A script's link to its run: the job, the checkpoints to go on from, and the file that takes its reports."""

import contextlib
import json
import os
import runpy
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BEAT_S = 1


class Link:
    def __init__(self, folder: Path, *, is_first_rank: bool) -> None:
        self.folder = folder
        self.is_first_rank = is_first_rank
        self.job: dict[str, Any] = json.loads((folder / "job.json").read_bytes())
        self._reports = os.environ["GPTLAUNCH_METRICS"]
        # The newest of each training, by its number.
        self.checkpoints = {saved.training: saved for saved in self._read_checkpoints()}
        self.trainings_begun = 0
        # The steps of a script's later trainings count on from those of its earlier ones.
        self.steps_before = 0
        self._beat_at = time.monotonic()

    def _read_checkpoints(self) -> list[Any]:
        if self._starts_again():
            return []
        module = Path(__file__).parents[2] / "store" / "script_notes.py"
        notes = runpy.run_path(str(module), run_name="_gptlaunch.notes")["read_script_notes"](self.folder)
        if self.is_first_rank and (warning := notes.check_newest()):
            self.warn(warning)
        return [saved for saved in notes.checkpoints if os.path.exists(saved.path)]

    def _starts_again(self) -> bool:
        """`launch.sh` by hand, on a finished run. Rank 0 sets the notes aside before it changes the status."""
        try:
            return bool(json.loads((self.folder / "status.json").read_bytes())["state"] == "completed")
        except (OSError, ValueError, KeyError):
            return False

    @property
    def is_trial(self) -> bool:
        """Under `smoke`, which must leave the real job's files as they are."""
        return "GPTLAUNCH_SMOKE" in os.environ

    @property
    def saves_by_default(self) -> bool:
        """Whether nobody chose --save-every."""
        return bool(self.job.get("derived", {}).get("save_every") == self.job["save_every"])

    @property
    def checkpoint_folder(self) -> Path:
        """One that lay inside the run folder follows it when it is moved or copied."""
        folder = Path(self.job.get("checkpoint_dir") or self.folder / "checkpoints")
        if folder.is_relative_to(self.job["out"]):
            return self.folder / folder.relative_to(self.job["out"])
        return folder

    def export_variables(self) -> None:
        os.environ["GPTLAUNCH_CHECKPOINTS"] = str(self.checkpoint_folder)
        os.environ.pop("GPTLAUNCH_RESUME", None)
        if self.checkpoints:
            os.environ["GPTLAUNCH_RESUME"] = self.checkpoints[max(self.checkpoints)].path

    def report(self, line: dict[str, Any]) -> None:
        if self.is_first_rank:
            # A full disk may pass, and the training with it.
            with contextlib.suppress(OSError), open(self._reports, "a") as file:
                file.write(json.dumps(line) + "\n")

    def warn(self, text: str) -> None:
        if self.is_first_rank:
            self.report({"warning": text})
        else:
            print(f"gptlaunch: {text}", file=sys.stderr)

    def beat(self) -> None:
        """Shows progress that is no step."""
        if self.is_first_rank and time.monotonic() - self._beat_at > _BEAT_S:
            self._beat_at = time.monotonic()
            with contextlib.suppress(OSError):
                (self.folder / ".control" / "heartbeat").touch()


class Guard:
    """Keeps a failure of ours from the training. It warns once, and says what the user now has to do without."""

    def __init__(self, link: Link, loss: str) -> None:
        self._link, self._loss = link, loss
        self.has_failed = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.has_failed:
                cause = traceback.format_exception_only(error)[-1].strip()[:300]
                self._link.warn(f"{self._loss} ({cause}). The training goes on as the script has it.")
            self.has_failed = True
