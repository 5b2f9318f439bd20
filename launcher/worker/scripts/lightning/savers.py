"""Keeps a script's own `ModelCheckpoint` callbacks as they were across a resume.

Lightning gives each launch a new folder, and then forgets which checkpoint is the best.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....store.scripts.seals import located, portable

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def is_local(path: Any) -> bool:
    return path is not None and "://" not in str(path)


def local_folders(trainer: Any) -> list[Any]:
    return list(filter(is_local, (getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)))


def folders_to_store(trainer: Any, run: Path) -> list[str | None]:
    folders = (getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)
    return [portable(Path(os.path.abspath(str(folder))), run) if is_local(folder) else None for folder in folders]


def return_to_folders(trainer: Any, stored: list[str | None], run: Path) -> None:
    """Point the callbacks at their stored folders, before they choose new ones. A folder the script names stays."""
    for saver, folder in zip(trainer.checkpoint_callbacks, stored, strict=False):
        if folder and getattr(saver, "dirpath", "") is None:
            saver.dirpath = os.path.realpath(located(folder, run))


def carry_states_over(trainer: Any, checkpoint: Mapping[str, Any], loaded: Path) -> None:
    """Change the states in a checkpoint to suit the folders as they are now, also after the run was moved."""
    for saver in trainer.checkpoint_callbacks:
        state = checkpoint.get("callbacks", {}).get(saver.state_key, {})
        if state.get("dirpath") and is_local(saver.dirpath):
            best = {_found(path, saver.dirpath): score for path, score in state.get("best_k_models", {}).items()}
            state |= {name: _found(state[name], saver.dirpath) for name in _PATHS if state.get(name)}
            state |= {"dirpath": saver.dirpath, "best_k_models": best}
            # Otherwise the callback would save this step a second time.
            if any(os.path.abspath(state.get(name) or "") == str(loaded) for name in _PATHS):
                saver._last_global_step_saved = checkpoint["global_step"]


def _found(path: str, folder: Any) -> str:
    moved = os.path.join(folder, os.path.basename(path))
    return moved if os.path.exists(moved) else path


def paths_needed(trainer: Any) -> set[str]:
    """Return the checkpoints that the script's callbacks keep track of."""
    savers = [vars(saver) for saver in trainer.checkpoint_callbacks]
    paths = [saver.get(name) for saver in savers for name in _PATHS]
    paths += [path for saver in savers for path in saver.get("best_k_models", ())]
    return {os.path.abspath(path) for path in paths if path}
