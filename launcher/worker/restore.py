"""Decides where a launch begins: at the newest good checkpoint, or at the job's first weights."""

from pathlib import Path
from typing import Any

from launcher.job.problems import Failure
from launcher.store.checkpoint import Checkpoint, Damaged, checkpoints_under, list_checkpoints
from launcher.store.checkpoint_writer import remove_drafts, set_aside
from launcher.store.run_folder import RunFolder
from launcher.worker.ranks import Ranks
from launcher.worker.start_weights import checkpoint_values, huggingface_weights, seeded_weights
from launcher.worker.state import Position, State


def restore(state: State, folder: RunFolder, inputs: dict[str, Any]) -> Position:
    job, ranks = state.job, state.ranks
    own = folder.checkpoints(job)
    candidates: list[Path] = []
    if ranks.rank == 0:
        remove_drafts(own)
        candidates = list_checkpoints(own)
        if inputs.get("resume"):
            candidates += [path for path in checkpoints_under(Path(inputs["resume"])) if path not in candidates]
    for path in ranks.from_first(candidates):
        checkpoint, fault = _open_together(path, ranks)
        if checkpoint:
            return state.load(checkpoint)
        if ranks.rank == 0:
            moved = f" It is now {set_aside(path).name}." if path.parent == own else ""
            folder.announce("warning", text=f"Passing over the checkpoint {path}, which is damaged: {fault}.{moved}")
    if inputs.get("resume"):
        raise Failure(f"No checkpoint under {inputs['resume']} is whole, so there is nothing to resume from.")
    if inputs.get("init_checkpoint"):
        checkpoint, fault = _open_together(Path(inputs["init_checkpoint"]), ranks)
        if checkpoint is None:
            raise Failure(f"The checkpoint {inputs['init_checkpoint']} is damaged: {fault}.")
        state.load_weights(checkpoint_values(checkpoint))
    elif inputs.get("init_files"):
        state.load_weights(huggingface_weights(job, inputs["init_files"]))
    elif job.init_from:
        raise Failure(f"The weights of --init-from {job.init_from} were not fetched. Launch with `gptlaunch run`.")
    else:
        state.load_weights(seeded_weights(job))
    return Position()


def _open_together(path: Path, ranks: Ranks) -> tuple[Checkpoint | None, str | None]:
    """The ranks share the work of verifying, and all reach the same verdict."""
    checkpoint = fault = None
    try:
        checkpoint = Checkpoint(path)
        checkpoint.verify(ranks.rank, ranks.size)
    except Damaged as error:
        fault = str(error)
    fault = ranks.from_first(next(filter(None, ranks.gather(fault)), None))
    return None if fault else checkpoint, fault
