"""Sums up a run in the figures that a comparison needs. A Pod sends them to whoever cannot see its folder."""

from typing import Any

import numpy as np

from launcher.results.curves import KEYS, OWN, Curve, measure, read_curves
from launcher.store.code.saved import SavedCode, digest, is_source
from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import recent_records

_RECENT = 1000


def curves_of(folder: RunFolder) -> dict[str, Curve]:
    return read_curves(folder.metrics, folder.own_speeds_after())


def summary_of(folder: RunFolder, curves: dict[str, Curve] | None = None) -> dict[str, Any]:
    curves = curves or curves_of(folder)
    recorded = {key.removeprefix(OWN): curve for key, curve in curves.items() if key in KEYS or key.startswith(OWN)}
    last: dict[str, float | None] = {
        key: float(known[-1]) for key, curve in recorded.items() if len(known := curve[np.isfinite(curve)])
    }
    # A curve does not tell a value that was not finite from one that was not reported.
    newest = {key: value for record in recent_records(folder.metrics, _RECENT) for key, value in record.items()}
    last |= {key: None for key in last if key in newest and newest[key] is None}
    return {"measured": measure(curves)._asdict(), "last": last, "code": _digest_of_sources(folder)}


def _digest_of_sources(folder: RunFolder) -> str | None:
    """Return a digest of the run's modules and configs. Its notes and its README change no result."""
    code = SavedCode.of(folder.path)
    if code is None:
        return None
    return digest(repr([file[2] for name, file in code.files.items() if is_source(name)]).encode())
