"""Holds the version of each stored format, and reads what earlier releases have stored.

Whatever a release has stored must open in every later one. When a format changes, raise its version and add the step
from the old one here. A script's ranks load this module too, so it works on plain data with the standard library.
"""

import os
import zlib
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from .problems import Refusal, brief

_STAMPED_BYTES = 2**16


class Format(Enum):
    """Lists the stored formats with their versions. Each stored document names its version under the key `format`."""

    JOB = ("job", 1)
    STATUS = ("status", 1)
    CONFIG = ("config", 1)
    CHECKPOINT = ("checkpoint", 1)
    OWNER = ("owner", 1)
    BASE_MODEL = ("base model", 1)
    TOKEN_NOTES = ("token notes", 1)
    SHARD_LIST = ("shard list", 1)
    SCRIPT_NOTES = ("script notes", 1)
    SEAL = ("seal", 1)
    TRAININGS = ("trainings", 1)
    ATTEMPTS = ("attempts", 1)
    CODE = ("code", 1)
    PACKAGES = ("packages", 1)
    PROFILE = ("profile", 1)
    COMPARISON = ("comparison", 1)
    WRITER = ("writer", 1)
    HANDLE = ("handle", 1)
    PULL = ("pull", 1)
    STORE = ("store", 1)
    STORE_NOTE = ("store note", 1)
    SENT_FILES = ("sent files", 1)
    HARDWARE = ("hardware", 1)
    PROXY = ("proxy", 1)
    # Kubernetes carries the portable job to its Pods. The note and the news make up a mirror.
    PORTABLE_JOB = ("portable job", 1)
    KUBERNETES_NOTE = ("Kubernetes note", 1)
    NEWS = ("news", 1)

    @property
    def version(self) -> int:
        return self.value[1]

    def require(self, found: object, where: object) -> None:
        """Refuse a document whose version this release does not read."""
        if found != self.version:
            raise Refusal(
                f"{where} has format {brief(found)}, and this gptlaunch reads format {self.version}. Upgrade gptlaunch."
            )


def run_id_of(job: Mapping[str, Any]) -> str:
    """Return the id in a `job.json`. Before 0.3 runs had none, and their path stands in."""
    return str(job.get("inputs", {}).get("run_id") or job.get("out"))


def is_path_for_id(run_id: str) -> bool:
    """Return whether the run id is a path, as it was before 0.3.

    Each resume then recorded the path by which it was given the run.
    """
    return os.path.isabs(run_id)


def names_itself_as_origin(resume: str, run: Path) -> bool:
    """Return whether the resume path lies in the run itself, as an in-place resume recorded it before 0.3."""
    return Path(resume).resolve().is_relative_to(run.resolve())


def has_old_default_of_save_every(job: Mapping[str, Any]) -> bool:
    """Return whether `save_every` is 0, the default up to 0.3. A job that now asks for no saves has "0s"."""
    return bool(job.get("save_every") == 0)


def saved_step_before_it_was_noted(status: Mapping[str, Any], announced: Iterable[int], *, saves: bool) -> int:
    """Work out the `saved_step` that a status lacked before 0.3.

    A job then always saved as it ended, and announced each save to its supervisor.
    """
    return int(max(0, *announced, status.get("step", 0) if saves else 0))


def own_speeds_after_before_it_was_noted(starts: list[int], *, has_resumed: bool) -> int:
    """Work out the `own_speeds_after` that a job lacked before 0.3. Only its last attempt is known to be its own."""
    return starts[-1] if starts and has_resumed else 0


def tokens_of_checkpoint(manifest: Mapping[str, Any], seq: int) -> int:
    """Return the tokens that have been trained on. Before 0.3 a manifest counted only the samples."""
    return int(manifest.get("tokens", manifest["samples"] * seq))


def may_have_mislabelled_weights(job: Mapping[str, Any]) -> bool:
    """Return whether a checkpoint's job is from before 0.3, and has DeepSpeed's round_robin_gradients.

    At ZeRO 1 and 2, that setting saved the weights under one another's names.
    """
    zero = job.get("deepspeed_keys", {}).get("zero_optimization", {})
    return zero.get("round_robin_gradients") is True and job.get("inputs", {}).get("run_id") is None


def noted_checkpoints(script_notes: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    """Return the checkpoints that 0.3 listed in `script-notes.json`, from the oldest on. Later ones have seals."""
    return tuple(
        {"training": int(one["training"]), "step": int(one["step"]), "path": os.fspath(one["path"])}
        | {"stamp": one["stamp"]}
        for one in script_notes["checkpoints"]
    )


def fault_of_noted_checkpoint(path: Path, stamp: int | None) -> str | None:
    """Return what is wrong with a checkpoint that 0.3 listed, or None.

    A checkpoint outside the run has a stamp: a checksum of the two ends of one of its files.
    """
    if stamp is None:
        return None
    file = path
    if (path / "trainer_state.json").is_file():
        file = path / "trainer_state.json"
    elif path.is_dir():
        file = max(filter(Path.is_file, sorted(path.iterdir())), key=lambda part: part.stat().st_size, default=path)
    if not file.is_file():
        return "it is empty"
    with file.open("rb") as content:
        beginning = content.read(_STAMPED_BYTES)
        content.seek(max(0, file.stat().st_size - _STAMPED_BYTES))
        found = zlib.crc32(beginning + content.read(_STAMPED_BYTES))
    return None if found == stamp else "it has changed since it was saved"


def members_of_comparison(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the variants that a `comparison.json` lists. Up to 0.3 it had only their folders, and its last table."""
    if "members" in saved:
        return list(saved["members"])
    rows = {os.path.basename(row["out"]): row for row in saved.get("variants", ()) if row.get("out")}
    folders = [folder for folder in saved.get("folders", ()) if folder in rows or folder in saved.get("jobs", ())]
    named = {folder: rows.get(folder, {"name": folder, "settings": {}}) for folder in folders}
    return [{"name": row["name"], "settings": row["settings"], "folder": folder} for folder, row in named.items()]
