"""Works out the report's axes: where a step lies in tokens and in time, and how much height a run may take."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from launcher.results.curves import Curve, gaps_before


class Window(NamedTuple):
    low: float
    high: float
    # The runs that rise above the window.
    leaving: list[str]


def window_for(values_by_run: Mapping[str, Curve], leeway: float) -> Window | None:
    """Return the range of values that a panel shows, or None if it can show all.

    A value is off the scale if it is over `leeway` times both its own run's first value and the highest value of the
    calmest run.
    """
    finite = {name: values[np.isfinite(values)] for name, values in values_by_run.items()}
    finite = {name: values for name, values in finite.items() if len(values)}
    if not finite:
        return None
    calmest = min(values.max() for values in finite.values())
    if calmest <= 0:
        return None
    limits = {name: leeway * max(calmest, values[0]) for name, values in finite.items()}
    leaving = [name for name, values in finite.items() if values.max() > limits[name]]
    if not leaving:
        return None
    # A run that leaves the window keeps its start and its lowest point in view.
    tops = [values[0] if name in leaving else values.max() for name, values in finite.items()]
    high = float(max(tops))
    low = float(min(values.min() for values in finite.values()))
    return Window(low, high, [name for name in leaving if finite[name].max() > high])


def positions(curves: Mapping[str, Curve], most: int) -> dict[str, list[float] | None]:
    """Return up to `most` steps, with the tokens and seconds of training up to each. The page interpolates the rest."""
    steps = curves["step"]
    if not len(steps):
        return {"step": None, "tokens": None, "seconds": None}
    chosen = np.unique(np.linspace(0, len(steps) - 1, most).astype(int))
    before_first = float(steps[0] - gaps_before(steps[:2])[0])
    found: dict[str, list[float] | None] = {"step": [before_first, *steps[chosen].tolist()]}
    for key in ("tokens", "seconds"):
        totals = curves[key][chosen]
        found[key] = [0.0, *totals.round(3).tolist()] if np.isfinite(totals).all() else None
    return found
