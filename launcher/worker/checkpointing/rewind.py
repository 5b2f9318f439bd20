"""Brings a run's records in line with the checkpoint that it continues from. Rank 0 does this as a launch begins."""

from launcher.store.checkpoints.folder import CheckpointFolder
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.checkpoints.search import Origin
from launcher.store.run import metrics
from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import Record


def rewind(checkpoints: CheckpointFolder, checkpoint: Checkpoint | None, validates: bool) -> list[Record]:
    """Steps after the checkpoint are about to be run again. Returns those before it that are still to be written.

    `validates` says that the checkpoint's own step is one that has a validation loss.
    """
    run = checkpoints.run
    origin = Origin.of(run)
    is_own = checkpoint is not None and checkpoints.has_written(checkpoint)
    step = checkpoint.step if checkpoint else 0
    if origin and origin.parent and not is_own:
        metrics.copy_through(RunFolder(origin.parent.out).metrics, run.metrics, step)
    else:
        metrics.cut_back(run.metrics, step)
        if not is_own and (run.last_metrics() or {"step": step})["step"] < step:
            # What it starts from has moved on since an attempt that saved nothing, whose steps lead nowhere now.
            metrics.cut_back(run.metrics, 0)
    run.update_status(state="running", error=None, saved_step=step if is_own else 0)
    if checkpoint is None or not (is_own or (origin and origin.parent)):
        return []
    last = run.last_metrics() or {"step": 0}
    if validates and checkpoint.unwritten_metrics and last["step"] == step and "val_loss" not in last:
        # A stop ended that validation. It is made up for now, and the line is written anew.
        metrics.cut_back(run.metrics, step - 1)
        return [last]
    return [record for record in checkpoint.unwritten_metrics if record["step"] > last["step"]]
