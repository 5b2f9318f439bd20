"""Decides what follows a supervised launch: a requeue, or advice to the user."""

import contextlib
import shlex

from launcher.job.spec import Job
from launcher.preflight.check import CheckedJob
from launcher.problems import Refusal, flag
from launcher.schedulers import own_submission
from launcher.schedulers.base.submission import Submission
from launcher.store.checkpoints.search import checkpoints_under
from launcher.store.run.folder import RunFolder
from launcher.supervisor.outcome import Outcome


def continue_or_advise(checked: CheckedJob, folder: RunFolder, outcome: Outcome) -> str | None:
    """Requeue a job that has ended early if that is due, and return a sentence on how the run goes on."""
    submission = own_submission(checked.scheduler.environment)
    if submission and (news := _requeue(submission, checked.job, outcome)):
        return news
    if checked.job.store and folder.has_trained():
        return f"Upload the rest with: gptlaunch run --resume {shlex.quote(checked.job.out)}"
    if checkpoint := _newest_checkpoint(checked.job, folder):
        return f"Continue from {checkpoint} with: gptlaunch run --resume {shlex.quote(checked.job.out)}"
    return None


def _requeue(submission: Submission, job: Job, outcome: Outcome) -> str | None:
    if submission.restarts_by_itself and (outcome.was_signalled or outcome.has_lost_nodes):
        return f"{submission.title} starts the job again from its checkpoint, unless the job was stopped."
    if not job.save:
        return None
    # A job that saved nothing would come back to the same place for ever.
    if outcome.state == "interrupted" and outcome.has_saved and submission.requeue_if_due(outcome.exit_code - 128):
        return "Requeued. The job will continue from its checkpoint."
    if outcome.has_lost_nodes and submission.requeue_for_lost_node():
        return "Requeued, to go on from the last checkpoint on nodes that work."
    return None


def _newest_checkpoint(job: Job, folder: RunFolder) -> str | None:
    if not job.script and (saved := checkpoints_under(folder.path)):
        return saved[0].name
    if job.runs_users_script and folder.read_status().get("state") != "completed":
        with contextlib.suppress(Refusal):
            checkpoints = folder.script_checkpoints()
            if newest := next(checkpoints.resumable(), None) if job.store else checkpoints.newest():
                return f"step {newest.step}"
    return None


def advise_on_missing_metrics(checked: CheckedJob, folder: RunFolder) -> list[str]:
    """Return warnings about steps that were not recorded. On a full disk, the ranks' own warning is lost too."""
    job = checked.job
    unused = [flag(name) for name in ("tensorboard", "wandb") if getattr(job, name)]
    if unused and job.runs_users_script and not folder.metrics.exists():
        return [f"The script reported no step to $GPTLAUNCH_METRICS, so {' and '.join(unused)} got nothing."]
    last_step = (folder.last_metrics() or {"step": 0})["step"]
    if job.script or max(checked.start.step, last_step) >= job.steps:
        return []
    warning = f"{folder.metrics} could not be written past step {last_step}."
    if job.save:
        warning += f" The checkpoint has the rest: make room, and run gptlaunch run --resume {shlex.quote(job.out)}"
    return [warning]
