"""Tells how far a run has come. It reads only the ends of the run's files, so it is quick however long the run is."""

import math
import statistics
from typing import Any, NamedTuple

from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import last_record_with, recent_records
from launcher.store.run.status import Status
from launcher.store.scripts.notes import total_steps

# Enough for one slow step not to count, and few enough to follow a change of pace.
_STEPS_FOR_PACE = 50


class Overview(NamedTuple):
    """Holds how far a run has come. None stands for what is not known."""

    last: dict[str, Any] | None
    steps: int | None
    val_loss: float | None
    val_step: int | None
    # Estimated from the last steps, without validating and saving. It is set only while the run is running.
    seconds_left: float | None


def overview_of(folder: RunFolder, status: Status) -> Overview:
    recent = recent_records(folder.metrics, _STEPS_FOR_PACE if status["state"] == "running" else 1)
    steps = total_steps(folder.settings_in_effect())
    validated = _finite(last_record_with(folder.metrics, "val_loss") or {})
    seconds_left = None
    if status["state"] == "running" and steps:
        seconds_left = _seconds_left(recent, steps, folder.own_speeds_after())
    last = _finite(recent[-1]) if recent else None
    return Overview(last, steps, validated.get("val_loss"), validated.get("step"), seconds_left)


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """Replace values that are not finite with None. Python reads a NaN from a file, but JSON has none."""
    lost = [key for key, value in record.items() if isinstance(value, float) and not math.isfinite(value)]
    return record | dict.fromkeys(lost)


def _seconds_left(recent: list[dict[str, Any]], steps: int, own_speeds_after: int) -> float | None:
    # The first step pays for allocating and compiling.
    own = [record for record in recent if record["step"] > own_speeds_after + 1]
    times = [record["step_time_s"] for record in own if isinstance(record.get("step_time_s"), int | float)]
    if not times:
        return None
    return float(statistics.median(times) * max(0, steps - recent[-1]["step"]))
