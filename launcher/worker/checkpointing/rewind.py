"""Brings a run's records in line with the checkpoint that it continues from. Rank 0 does this as a launch begins."""

from launcher.store.checkpoints.folder import CheckpointFolder
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.checkpoints.search import Origin
from launcher.store.run import metrics
from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import Record


def rewind(checkpoints: CheckpointFolder, checkpoint: Checkpoint | None, validates: bool) -> list[Record]:
    """Cut the metrics back to the checkpoint, and return the records up to it that are still to be written.

    The steps after the checkpoint are about to be run again. `validates` says whether the checkpoint's own step has a
    validation loss.
    """
    run = checkpoints.run
    origin = Origin.of(run)
    is_own = checkpoint is not None and checkpoints.has_written(checkpoint)
    step = checkpoint.step if checkpoint else 0
    if origin and origin.parent and not is_own:
        metrics.copy_through(RunFolder(origin.parent.out).metrics, run.metrics, step)
    else:
        metrics.cut_back(run.metrics, step)
        if not is_own and (kept := run.last_metrics()) and kept["step"] < step:
            # The origin has moved on since an attempt that saved nothing, so that attempt's steps are obsolete.
            metrics.cut_back(run.metrics, 0)
    run.update_status(state="running", error=None, saved_step=step if is_own else 0)
    if checkpoint is None or not (is_own or (origin and origin.parent)):
        return []
    last = run.last_metrics() or {"step": 0}
    if validates and checkpoint.unwritten_metrics and last["step"] == step and "val_loss" not in last:
        # A stop cut that validation short. It runs again now, and the line is rewritten.
        metrics.cut_back(run.metrics, step - 1)
        return [last]
    return [record for record in checkpoint.unwritten_metrics if record["step"] > last["step"]]
