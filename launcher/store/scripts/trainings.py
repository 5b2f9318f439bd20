"""Tells a script's trainings apart in `seals/trainings.json`, so that each resumes only from its own checkpoints.

Counting them would not do, since a script may skip a training whose result is there.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...migrations import Format
from ...problems import Refusal
from ..files import write_json
from .checkpoints import ScriptCheckpoints
from .seals import located

# What is known of a training as it begins, with how a message names each.
MARKS = {
    "model": "its model",
    "site": "the line that starts it",
    "folder": "its folder",
    "data": "the length of its data",
    "samples": "its samples",
    "settings": "its settings",
    "weights": "its first weights",
    "job": "the job's options",
}


class TrainingRecord(NamedTuple):
    number: int
    # Empty for a training of 0.3, which is known only by its number.
    marks: Mapping[str, Any]
    # The attempt that last ran it.
    attempt: str = ""
    # The steps of a script's later trainings count on from those of its earlier ones.
    steps_before: int | None = None
    steps: int = 0
    has_ended: bool = False
    # True if it must not be taken further: it has stopped early, or a later one has begun from its result.
    is_final: bool = False
    # The mark of the weights that it ended with.
    result: Any = None

    def differences(self, marks: Mapping[str, Any]) -> set[str]:
        return {name for name, mark in self.marks.items() if marks.get(name) != mark}


class Trainings:
    def __init__(self, checkpoints: ScriptCheckpoints) -> None:
        self._checkpoints = checkpoints
        self._path = checkpoints.path / "trainings.json"
        self._records: list[TrainingRecord] = []
        # True once the script has run to its end, so that all of its trainings are on record.
        self._has_completed = False
        try:
            saved = json.loads(self._path.read_bytes())
            Format.TRAININGS.require(saved["format"], self._path)
            self._records = [TrainingRecord(**record) for record in saved["trainings"]]
            self._has_completed = saved["has_completed"]
        except FileNotFoundError:
            last = max((seal.training for seal in checkpoints.seals()), default=-1)
            self._records = [TrainingRecord(number, {}) for number in range(last + 1)]
        except (ValueError, KeyError, TypeError):
            raise Refusal(f"{self._path} is not as gptlaunch wrote it. Restore it, or start anew.") from None

    def begin(self, marks: Mapping[str, Any], attempt: str) -> tuple[TrainingRecord, set[str]]:
        """Return the record of the training that is beginning, and the marks in which it has changed."""
        # This attempt's earlier trainings are over, even if the script got past them by catching an error.
        passed: dict[str, Any] = {"has_ended": True, "is_final": True}
        self._records = [one._replace(**passed) if one.attempt == attempt else one for one in self._records]
        self._records = [self._with_same_spelling(one, marks.get("folder")) for one in self._records]
        waiting = [one for one in self._records if one.attempt != attempt]
        candidates = [one for one in waiting if self._may_be(one, marks)]
        record = min(candidates, key=lambda one: len(one.differences(marks)), default=None)
        if record is None:
            record = self._new(waiting, marks)
        changed = record.differences(marks)
        if record.steps_before is None:
            earlier = self._records[: record.number][-1:]
            record = record._replace(steps_before=sum((one.steps_before or 0) + one.steps for one in earlier))
        if "settings" in changed:
            record = record._replace(is_final=False)
        # A training that goes on with new settings counts as unfinished, in case it is killed now.
        has_ended = record.has_ended and (record.is_final or "settings" not in changed)
        record = record._replace(marks=marks, attempt=attempt, has_ended=has_ended)
        self._put(record)
        return record, changed

    def _with_same_spelling(self, known: TrainingRecord, folder: str | None) -> TrainingRecord:
        """Return the record with this spelling of its folder, which changes when the run or its project is moved."""
        before, run = known.marks.get("folder"), self._checkpoints.run
        if before and folder and located(before, run) == located(folder, run):
            return known._replace(marks={**known.marks, "folder": folder})
        return known

    def _may_be(self, known: TrainingRecord, marks: Mapping[str, Any]) -> bool:
        differing = known.differences(marks)
        if "model" in differing or ({"site", "folder"} <= differing and differing & {"data", "settings"}):
            return False
        if known.has_ended and "weights" in differing and known.result and marks["weights"] == known.result:
            return False
        if not self._records[-1].has_ended:
            return True
        # It may be a later training, which the run has never reached. To train again is safe, and to skip it is not.
        if len(self._records) == 1 and (self._has_completed or "job" in differing):
            is_extended = self._has_completed and ("job" not in differing or "settings" in differing)
            return is_extended or differing.isdisjoint(("folder", "samples"))
        return differing - {"job"} <= {"weights"} or differing - {"job"} <= {"site"}

    def _new(self, waiting: list[TrainingRecord], marks: Mapping[str, Any]) -> TrainingRecord:
        self._has_completed = False
        unfinished = next((one for one in waiting if not one.has_ended), None)
        if unfinished is None:
            return TrainingRecord(len(self._records), marks)
        if saved := self._checkpoints.newest(unfinished.number):
            changed = " and ".join(text for name, text in MARKS.items() if name in unfinished.differences(marks))
            raise Refusal(
                f"The script begins another training than the one that saved {saved.path}: it differs in {changed}. "
                "Undo that change, or start anew with another --out."
            )
        return TrainingRecord(unfinished.number, marks, steps_before=unfinished.steps_before)

    def end(self, number: int, steps: int, result: Any, *, has_ended: bool, has_stopped_early: bool) -> None:
        record = self._records[number]
        # A final training that is only run again has ended before, however far this attempt has come.
        if has_ended or not record.is_final:
            is_final = has_stopped_early or record.is_final
            self._put(record._replace(steps=steps, result=result, has_ended=has_ended, is_final=is_final))

    @property
    def has_stopped_early(self) -> bool:
        return bool(self._records) and self._records[-1].is_final

    def folders(self) -> list[Path]:
        return [located(one.marks["folder"], self._checkpoints.run) for one in self._records if one.marks.get("folder")]

    def note_completion(self) -> None:
        if self._path.exists():
            self._has_completed = True
            self._write()

    def _put(self, record: TrainingRecord) -> None:
        self._records[record.number : record.number + 1] = [record]
        self._write()

    def _write(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        records = [record._asdict() for record in self._records]
        write_json(
            self._path, {"format": Format.TRAININGS.version, "has_completed": self._has_completed, "trainings": records}
        )
