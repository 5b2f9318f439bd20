"""Loads a ZeRO checkpoint on another number of ranks, through DeepSpeed's universal format."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..link import Link
from ..peers import Peers

_FOLDER = ".universal"
_BEAT_S = 1


@contextlib.contextmanager
def made_universal(engine: Any, checkpoint: Path, link: Link, peers: Peers) -> Iterator[Path]:
    """Yield a folder that the engine loads in the checkpoint's place. Every rank must call this."""
    folder, is_local_first = link.folder / _FOLDER, os.environ.get("LOCAL_RANK", "0") == "0"
    whole = folder / peers.from_first(os.urandom(8).hex())
    # The other nodes convert it themselves only if they have their own disks.
    for is_turn in (peers.rank == 0, is_local_first):
        fault = None
        if is_turn and not (whole / "latest_universal").exists():
            with link.own_work():
                fault = _convert(checkpoint, whole, link, clears=peers.rank == 0)
        if fault := next(filter(None, peers.from_all(fault)), None):
            link.fail(f"DeepSpeed cannot convert {checkpoint} for {peers.count} ranks: {fault} Keep the ranks it had.")
    engine._config.load_universal_checkpoint = True
    try:
        yield whole
    finally:
        engine._config.load_universal_checkpoint = False
    if engine.zero_optimization_stage() == 3:
        _mend_stage_3(engine.optimizer.optimizer, next(whole.glob("*/zero/optimizer_state.pt")))
    peers.from_all(None)
    if is_local_first:
        with link.own_work():
            shutil.rmtree(folder, ignore_errors=True)


def _mend_stage_3(optimizer: Any, file: Path) -> None:
    """Give each group its own step and settings again. DeepSpeed 0.20 gives all of them the first group's."""
    torch = sys.modules["torch"]
    saved = torch.load(file, map_location="cpu", weights_only=False)["optimizer_state_dict"]["param_groups"]
    for group, before in zip(optimizer.param_groups, saved, strict=True):
        group.update({name: value for name, value in before.items() if name != "params"})
    for state in optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].clone()


def _convert(checkpoint: Path, whole: Path, link: Link, *, clears: bool) -> str | None:
    """Run DeepSpeed's converter, and return its last words if it fails."""
    if clears:
        shutil.rmtree(whole.parent, ignore_errors=True)
    tag = (checkpoint / "latest").read_text().strip()
    whole.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    command += ["--input_folder", str(checkpoint / tag), "--output_folder", str(whole / tag)]
    environment = {name: value for name, value in os.environ.items() if name != "GPTLAUNCH_RANK"}
    log = whole / "log"
    with log.open("wb") as output:
        converter = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    while converter.poll() is None:
        link.beat()
        with contextlib.suppress(subprocess.TimeoutExpired):
            converter.wait(_BEAT_S)
    if converter.returncode == 0:
        return None
    last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
    return f"its converter ended with code {converter.returncode} ({last})."
