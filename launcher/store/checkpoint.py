"""Reads checkpoints: a JSON manifest, and safetensors files that hold stretches of flattened tensors."""

import hashlib
import json
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.job.problems import Refusal
from launcher.job.spec import Job
from launcher.store.run_folder import RunFolder

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHECKPOINT_FORMAT = 1
MANIFEST = "manifest.json"
KINDS = ("weight", "exp_avg", "exp_avg_sq")
# Larger checkpoints have their checksums verified by the ranks, in parallel, and only their sizes before launch.
_VERIFY_BEFORE_LAUNCH_BYTES = 2**31


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


def tensor_key(name: str, kind: str, start: int) -> str:
    return f"{name}/{kind}/{start}"


def manifest_checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path.is_dir() and re.fullmatch(r"step-[0-9]+", path.name) is not None)


def checkpoints_under(path: Path) -> list[Path]:
    """The checkpoints that a user means by `path`: itself, a run's, or a folder's. Newest first."""
    run = RunFolder(path)
    if run.holds_run():
        return list_checkpoints(run.checkpoints(Job.from_json(run.read_job())))
    return [path] if is_checkpoint(path) else list_checkpoints(path)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest: dict[str, Any] = dict(json.loads((path / MANIFEST).read_bytes()))
        except OSError as error:
            raise Damaged(f"its {MANIFEST} cannot be read ({error.strerror})") from None
        except (ValueError, TypeError, RecursionError):
            raise Damaged(f"its {MANIFEST} is cut short or is not JSON") from None
        version = self.manifest.get("format")
        if isinstance(version, int) and version > CHECKPOINT_FORMAT:
            raise Refusal(
                f"{path} has checkpoint format {version}, and this gptlaunch reads format {CHECKPOINT_FORMAT}. "
                "Upgrade gptlaunch."
            )
        if self.manifest.get("sha256") != manifest_checksum(self.manifest):
            raise Damaged(f"its {MANIFEST} does not match its checksum")
        self.step: int = self.manifest["step"]
        self.job = Job.from_json(self.manifest["job"])
        self.files: dict[str, dict[str, Any]] = self.manifest["files"]
        self.tokenizer = path / "tokenizer.json"
        self._check_sizes()

    def _check_sizes(self) -> None:
        for name, entry in self.files.items():
            if Path(name).name != name or not (self.path / name).is_file():
                raise Damaged(f"{name} is missing")
            size = (self.path / name).stat().st_size
            if size != entry["bytes"]:
                raise Damaged(f"{name} has {size:,} bytes and should have {entry['bytes']:,}")

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Checks every `shares`-th file against its checksum."""
        for name in list(self.files)[share::shares]:
            with (self.path / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != self.files[name]["sha256"]:
                    raise Damaged(f"{name} does not match its checksum")

    @cached_property
    def _stretches(self) -> dict[str, list[tuple[int, int, str]]]:
        stretches = defaultdict(list)
        for file, entry in self.files.items():
            for name, start, length in entry.get("stretches", ()):
                stretches[name].append((start, start + length, file))
        return stretches

    def read(self, name: str, start: int, length: int, kind: str = "weight") -> "NDArray[Any]":
        """A stretch of a flattened tensor, in fp32, gathered from whichever files hold it."""
        import numpy as np
        from safetensors import safe_open

        values, filled = np.empty(length, np.float32), 0
        for first, last, file in self._stretches[name]:
            low, high = max(start, first), min(start + length, last)
            if low < high:
                with safe_open(self.path / file, "numpy") as tensors:
                    stored = tensors.get_slice(tensor_key(name, kind, first))
                    values[low - start : high - start] = stored[low - first : high - first]
                filled += high - low
        if filled != length:
            raise Damaged(f"it holds {filled:,} of {length:,} values that are needed from {name}")
        return values


def newest_good(path: Path, *, thorough: bool = False) -> tuple[Checkpoint | None, list[str]]:
    """The newest whole checkpoint under `path`, and what is wrong with each newer one."""
    faults: list[str] = []
    for candidate in checkpoints_under(path):
        try:
            checkpoint = Checkpoint(candidate)
            if thorough or sum(entry["bytes"] for entry in checkpoint.files.values()) <= _VERIFY_BEFORE_LAUNCH_BYTES:
                checkpoint.verify()
            return checkpoint, faults
        except Damaged as fault:
            faults.append(f"The checkpoint {candidate} is damaged: {fault}.")
    return None, faults


def require_checkpoint(path: Path, *, thorough: bool = False) -> tuple[Checkpoint, list[str]]:
    """Like `newest_good`, with warnings for the damaged ones, and a refusal if there is none."""
    checkpoint, faults = newest_good(path, thorough=thorough)
    if checkpoint is not None:
        return checkpoint, [f"{fault} Using {checkpoint.path.name} instead." for fault in faults]
    if faults:
        raise Refusal(*(f"{fault} Restore it, or name another checkpoint." for fault in faults))
    state = "holds no checkpoint" if path.exists() else "does not exist"
    raise Refusal(f"{path} {state}. Name a run folder that has saved, or one of its checkpoints/step-N folders.")
