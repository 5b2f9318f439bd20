"""Watches the reports of a script's own loop, seals its checkpoints, and finds when the run has to fail.

Rank 0's parent has one `LoopWatch`, which reads each line as it comes. Rank 0 itself has another, which reads before
the loop changes its weights or its files. Whichever comes to a checkpoint first seals it.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...divergence import Divergence, describe_bad_state, describe_scripts_divergence
from ...problems import Refusal
from ..files import reason, write_whole
from ..ownership import locked
from .checkpoints import ScriptCheckpoints
from .demands import demands_in, describe_contradiction
from .reports import Report, ReportReader, SavedCheckpoint
from .seals import Seal


class LoopWatch:
    def __init__(self, checkpoints: ScriptCheckpoints, job: Mapping[str, Any], warn: Callable[[str], None]) -> None:
        self._checkpoints, self._job, self._warn = checkpoints, job, warn
        self._control = checkpoints.run / ".control"
        self._reader = ReportReader(self._control / "reports.jsonl")
        self._workdir = job.get("workdir") or "/"
        self._facts: dict[str, Any] = {"ranks": job["world_size"]}
        self._resumes = checkpoints.newest()
        # A loop may scale its loss without saying so.
        self._divergence = Divergence(scales_loss=True)
        self._has_judged_settings = False
        self._unsealed: list[tuple[int, SavedCheckpoint, bool]] = []
        # Why the run has to fail.
        self.verdict: str | None = None

    def read_on(self, is_finite: Callable[[], bool] = lambda: True, *, is_final: bool = False) -> list[Seal]:
        """Read the new lines, and return the seals of the checkpoints among them.

        `is_finite` says whether the state that the last of them was saved from is finite.
        """
        for report in self._reader.read_on(is_final):
            self._take(report)
        sealed: list[Seal] = []
        try:
            while self._unsealed:
                sealed += filter(None, [self._seal_once(*self._unsealed[0])])
                del self._unsealed[0]
            if sealed and not is_finite():
                self._fail(describe_scripts_divergence(describe_bad_state(sealed[-1].step)))
                self._checkpoints.disown(sealed.pop())
        except Refusal as refusal:
            self._unsealed = []
            self._fail(str(refusal))
        except OSError as error:
            # The next reading tries again.
            self._warn(f"A checkpoint does not count until it can be sealed: {reason(error)}.")
        return sealed

    @property
    def has_sealed_all(self) -> bool:
        return not self._unsealed

    def judge_ending(self) -> None:
        """Check for divergence once the loop has run to its end."""
        if finding := self._divergence.finding(is_last=True):
            self._fail(describe_scripts_divergence(finding))

    def _fail(self, text: str) -> None:
        self.verdict = self.verdict or text

    def _take(self, report: Report) -> None:
        self._workdir = report.workdir or self._workdir
        if report.is_followed:
            return
        if report.settings:
            self._judge_settings(report.settings)
        if record := report.record:
            numbers = {name: math.nan if value is None else value for name, value in record.items()}
            if "loss" in numbers:
                self._divergence.note_loss(record["step"], numbers["loss"])
            if "grad_norm" in numbers:
                self._divergence.note_gradients(record["step"], are_finite=math.isfinite(numbers["grad_norm"]))
            if finding := self._divergence.finding():
                self._fail(describe_scripts_divergence(finding))
            self._has_judged_settings |= "loss" in numbers
        if report.checkpoint and (self._divergence.bad_losses or not self.verdict):
            saved = report.checkpoint._replace(path=os.path.abspath(Path(self._workdir, report.checkpoint.path)))
            self._unsealed.append((self._reader.offset, saved, self._divergence.bad_losses > 0))

    def _judge_settings(self, settings: Mapping[str, Any]) -> None:
        """Check the settings with which the loop begins, and no later ones. A later stage may well have others."""
        if "global_batch" in settings:
            self._facts["global_batch"] = settings["global_batch"]
        if self._has_judged_settings:
            return
        if contradiction := describe_contradiction(self._job, settings):
            self._fail(contradiction)
        before = self._resumes.facts if self._resumes else {}
        now = self._facts
        if "global_batch" not in before or "global_batch" in demands_in(self._job):
            return
        if before["ranks"] != now["ranks"] and now.get("global_batch") not in (None, before["global_batch"]):
            self._fail(
                f"The run was saved with a global batch of {before['global_batch']}, and with {now['ranks']} in place "
                f"of {before['ranks']} ranks the script makes it {now['global_batch']}. Have the script keep it, go "
                f"back to the same ranks, or accept the change with --global-batch {now['global_batch']}."
            )

    def _seal_once(self, offset: int, saved: SavedCheckpoint, has_bad_loss: bool) -> Seal | None:
        done = self._control / "reports-sealed"
        with locked(self._control):
            with contextlib.suppress(FileNotFoundError, ValueError):
                # A script that opens its reports with "w" uses the same offsets again.
                done_offset, done_step = map(int, done.read_bytes().split())
                if offset <= done_offset and saved.step <= done_step:
                    own = (seal for seal in self._checkpoints.seals() if str(seal.path) == saved.path)
                    return next((seal for seal in own if seal.step == saved.step), None)
            seal = self._seal(saved, has_bad_loss)
            with contextlib.suppress(OSError):
                write_whole(done, f"{offset} {saved.step}".encode(), durably=False)
        return seal

    def _seal(self, saved: SavedCheckpoint, has_bad_loss: bool) -> Seal | None:
        checkpoints, path = self._checkpoints, Path(saved.path)
        if not path.exists():
            self._warn(f"The script has reported the checkpoint {path}, which does not exist, so it does not count.")
            return None
        # A trial must leave the folder to the real run.
        if "GPTLAUNCH_SMOKE=1" not in self._job["env"]:
            checkpoints.claim_reported(path, saved.step)
        seal = checkpoints.next_seal(saved.training, saved.step, path, facts=dict(self._facts))
        if has_bad_loss:
            self._warn(f"The checkpoint of step {saved.step} does not count, as its loss is not finite.")
            checkpoints.disown(seal)
            return None
        seal = checkpoints.publish(seal)
        if not checkpoints.spare(seal).make():
            self._warn(
                f"{path.parent} takes no hard links, so nothing keeps a checkpoint that the script removes too early. "
                "Have it report each checkpoint before it removes or overwrites an older one."
            )
        # The seal before the newest stays, since rank 0 may yet find that the newest is not finite.
        for before in itertools.islice(checkpoints.resumable(), 1, 2):
            checkpoints.forget_before(before)
        return seal
