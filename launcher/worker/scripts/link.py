"""Links a script to its run: the job, the checkpoints to resume from, and the file that takes its reports."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ...problems import Refusal
from ...store.files import afresh, reason
from ...store.retention import Retention
from ...store.scripts.checkpoints import ScriptCheckpoints
from ...store.scripts.seals import Seal
from ...store.scripts.trainings import Trainings

_BEAT_S = 1
_POLL_S = 0.05
_WITHOUT_US = "With --no-integrations, the script can load $GPTLAUNCH_RESUME itself."


def is_trial() -> bool:
    """Return whether this runs under `smoke` or `rehearse`, which must leave the real job's files as they are."""
    return "GPTLAUNCH_SMOKE" in os.environ or "GPTLAUNCH_REHEARSAL" in os.environ


class Link:
    def __init__(self, folder: Path, end_with_error: Callable[[str], NoReturn]) -> None:
        self.folder = folder
        # This ends the process, since the script might catch an exception.
        self.fail = end_with_error
        self.is_first_rank = os.environ.get("RANK", "0") == "0"
        self._job_file = next(filter(Path.exists, (folder / ".offered.json", folder / "job.json")))
        self.job: dict[str, Any] = json.loads(self._job_file.read_bytes())
        self.reports = os.environ["GPTLAUNCH_METRICS"]
        # When `launch.sh` is run by hand, the folder may belong to a live job, whose records are not ours to write.
        self.keeps_records = self.reports != os.devnull
        self.checkpoints = ScriptCheckpoints(folder, self.job["inputs"].get("run_id") or self.job["out"])
        # Whether a trainer's callback is at work, and whether the script writes reports of its own.
        self.is_following = self.script_reports = False
        # Each of these is told whether the script has run to its end.
        self.at_exit: list[Callable[[bool], None]] = []
        self._unsent = ""
        self._warned: set[str] = set()
        self._beat_at = time.monotonic()
        self._own_work = threading.local()
        self._tidying: threading.Thread | None = None

    def recover(self, *, is_supervised: bool) -> Seal | None:
        """Return the checkpoint to resume from. Every rank must call this, before the script starts."""
        checkpoints = self.checkpoints
        if self.keeps_records:
            for warning in checkpoints.recover():
                self.warn(warning)
            for folder in (self.checkpoint_folder, *self._folders_of_trainings()):
                checkpoints.folder(folder).release_if_empty()
            checkpoints.recovered.touch()
        elif not is_supervised:
            return None if self._starts_again() else checkpoints.newest_whole()[0]
        elif checkpoints.path.exists() or any(checkpoints.seals()):
            while not afresh(checkpoints.recovered).exists():
                time.sleep(_POLL_S)
            return next(checkpoints.resumable(), None)
        return checkpoints.newest()

    def _folders_of_trainings(self) -> list[Path]:
        return [*map(Path, self.job["inputs"].get("script_folders", ())), *Trainings(self.checkpoints).folders()]

    def _starts_again(self) -> bool:
        """Return whether `launch.sh` is being run by hand on a finished run.

        Rank 0 sets the seals aside before it changes the status.
        """
        try:
            return bool(json.loads((self.folder / "status.json").read_bytes())["state"] == "completed")
        except (OSError, ValueError, KeyError):
            return False

    @property
    def saves_by_default(self) -> bool:
        """Return whether --save-every was left at its default."""
        return bool(self.job.get("derived", {}).get("save_every") == self.job["save_every"])

    @property
    def checkpoint_folder(self) -> Path:
        """Return the checkpoint folder. One inside the run folder follows the run when it is moved or copied."""
        folder = Path(self.job.get("checkpoint_dir") or self.folder / "checkpoints")
        if folder.is_relative_to(self.job["out"]):
            return self.folder / folder.relative_to(self.job["out"])
        return folder

    def export_variables(self, resumes: Seal | None) -> None:
        os.environ["GPTLAUNCH_JOB"] = str(self._job_file)
        os.environ["GPTLAUNCH_CHECKPOINTS"] = str(self.checkpoint_folder)
        os.environ.pop("GPTLAUNCH_RESUME", None)
        if resumes:
            os.environ["GPTLAUNCH_RESUME"] = str(resumes.path)

    def report(self, line: dict[str, Any]) -> None:
        if not self.keeps_records:
            return
        self._unsent += json.dumps(line) + "\n"
        # A full disk may clear up, so keep the lines and let the training go on.
        with self.own_work(), contextlib.suppress(OSError):
            with open(self.reports, "a") as file:
                file.write(self._unsent)
            self._unsent = ""

    @contextlib.contextmanager
    def spending(self, part: str) -> Iterator[None]:
        """Report how long the training stands still for "validating" or for "saving"."""
        began_at = time.perf_counter()
        try:
            yield
        finally:
            self.report({"$spent": [part, time.perf_counter() - began_at]})

    def warn(self, text: str) -> None:
        if text in self._warned:
            return
        self._warned.add(text)
        if self.keeps_records:
            self.report({"warning": text, "$followed": True})
        else:
            print(f"gptlaunch: {text}", file=sys.stderr)

    @property
    def is_at_own_work(self) -> bool:
        return getattr(self._own_work, "is_on", False)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Tell the audit hook in `loop.py` that what this thread does now is not the script's doing."""
        was_on, self._own_work.is_on = self.is_at_own_work, True
        try:
            yield
        finally:
            self._own_work.is_on = was_on

    @contextlib.contextmanager
    def failing_on_refusal(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.fail(str(refusal))

    @contextlib.contextmanager
    def failing_on_errors(self) -> Iterator[None]:
        """End the job if rank 0's own work fails, since the other ranks are waiting for it."""
        try:
            with self.failing_on_refusal():
                yield
        except OSError as error:
            self.fail(f"Cannot use {error.filename or self.folder}: {reason(error)}. Check that disk, and resume.")
        except Exception as error:
            traceback.print_exc()
            self.fail(f"gptlaunch cannot keep the script's records ({error!r}). Give --no-integrations to go without.")

    def tidy_after(self, seal: Seal, keep: int = 0, is_needed: Callable[[Seal], bool] = lambda _: False) -> None:
        """Secure a new checkpoint and then remove older ones, while the training goes on."""
        self.finish_tidying()
        keeping = Retention(self.job["keep"] or keep, self.job["keep_every"])
        self._tidying = threading.Thread(target=self._tidy, args=(seal, keeping, is_needed), name="gptlaunch-tidying")
        self._tidying.start()

    def _tidy(self, seal: Seal, keeping: Retention, is_needed: Callable[[Seal], bool]) -> None:
        try:
            with self.own_work():
                self.checkpoints.secure(seal)
                self.checkpoints.prune(seal, keeping, is_needed)
        except (OSError, Refusal) as error:
            cause = reason(error) if isinstance(error, OSError) else error
            self.warn(f"A step is saved, but {seal.path.parent} cannot be tidied up: {cause}.")

    def finish_tidying(self) -> None:
        if self._tidying:
            self._tidying.join()

    @contextlib.contextmanager
    def following(self, callback: Any) -> Iterator[None]:
        """Mark a library's training as under way, and detach its callback, if it has one, however it ends."""
        self.is_following, has_ended = True, False
        try:
            yield
            has_ended = True
        finally:
            self.is_following = False
            if callback:
                callback.detach(has_ended=has_ended)

    def beat(self) -> None:
        """Touch the heartbeat file, to show progress between steps."""
        if self.keeps_records and time.monotonic() - self._beat_at > _BEAT_S:
            self._beat_at = time.monotonic()
            with self.own_work(), contextlib.suppress(OSError):
                (self.folder / ".control" / "heartbeat").touch()


class Guard:
    """Keeps our own failures from ending the training. It warns once, and says what the user has to do without."""

    def __init__(self, link: Link, loss: str, *, guards_resume: bool = False) -> None:
        """Take `loss`, the warning's text for what no longer works after a failure.

        With `guards_resume`, a run that has saved fails instead, since it must not start from nothing.
        """
        self._link, self._loss, self._guards_resume = link, loss, guards_resume
        self.has_failed = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = traceback.format_exception_only(error)[-1].strip()[:300]
            if self._guards_resume and any(self._link.checkpoints.resumable()):
                traceback.print_exc()
                self._link.fail(f"{self._loss} ({cause}), so it cannot go on from its checkpoint. {_WITHOUT_US}")
            if not self.has_failed:
                self._link.warn(f"{self._loss} ({cause}). The training goes on as the script has it.")
            self.has_failed = True
