"""The ways in which `run` goes on after its checks: supervising, following node 0, or submitting to a queue."""

import contextlib
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launcher.cli.supervising import see_through
from launcher.cli.terminal import output
from launcher.cli.terminal.describe import describe_launch
from launcher.cli.terminal.progress import Lines
from launcher.preflight.check import Checked
from launcher.preflight.inputs.script_resume import is_complete
from launcher.problems import Refusal, flag
from launcher.render.files import render
from launcher.runner.write_mirror import mirrored
from launcher.runner.write_run import written
from launcher.schedulers import own_submission
from launcher.schedulers.base import QueueLauncher, Submission
from launcher.schedulers.run_state import current_state, shown_path, stop
from launcher.store.checkpoints.search import checkpoints_under
from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror
from launcher.supervisor.outcome import Outcome


class Launched(NamedTuple):
    folder: RunFolder
    outcome: Outcome
    warnings: Sequence[str]
    submission: Submission | None = None

    def to_json(self) -> dict[str, Any]:
        document = {
            "out": str(shown_path(self.folder)),
            "state": self.outcome.state,
            "error": self.outcome.error,
            "last": self.folder.last_metrics(),
        }
        if self.submission:
            document[f"{self.submission.name}_job"] = self.submission.job_id
        return document | {"warnings": list(self.warnings)}


def launch(checked: Checked, *, describes: bool = True) -> Launched:
    folder = RunFolder(checked.job.out)
    if _is_finished(checked, folder):
        return _confirm_finished(checked, folder)
    if is_complete(checked.job, checked.start):
        output.say(f"{checked.job.out} is complete. Another --steps, or other arguments after --, would extend it.")
        return Launched(folder, Outcome("completed", 0), checked.warnings, checked.launcher.submission_of(folder))
    if checked.job.node_rank:
        return _follow(checked, folder)
    if isinstance(checked.launcher, QueueLauncher):
        return _submit(checked, folder, checked.launcher, describes)
    return _supervise(checked, folder, describes)


def _is_finished(checked: Checked, folder: RunFolder) -> bool:
    job, resumes = checked.job, checked.start.resumes
    if not (resumes and resumes.step == job.steps and checked.start.in_place):
        return False
    # The last step is saved before it is validated and recorded, and a stop or a kill can come in between.
    last = folder.last_metrics() or {}
    if resumes.unwritten_metrics and last.get("step") != job.steps:
        return False
    owes_validation = resumes.unwritten_metrics and "val_loss" not in last
    owes_test_loss = job.log_format == "megatron" and job.eval_steps
    return folder.read_status().get("state") == "completed" or not (owes_validation or owes_test_loss)


def _confirm_finished(checked: Checked, folder: RunFolder) -> Launched:
    job = checked.job
    if not job.node_rank and checked.launcher.shares_files:
        with folder.lock():
            folder.update_status(state="completed", error=None, step=job.steps)
    output.say(f"{job.out} has already made its {job.steps} steps. A larger --steps extends it.")
    return Launched(folder, Outcome("completed", 0), checked.warnings, checked.launcher.submission_of(folder))


def _supervise(checked: Checked, folder: RunFolder, describes: bool) -> Launched:
    job = checked.job
    checked, outcome, shown = see_through(checked, folder, describes=describes)
    if outcome.error:
        output.ending(outcome.error)
        _offer_to_continue(checked, folder, outcome, has_saved=any(lines.checkpoint for lines in shown))
        return Launched(folder, outcome, checked.warnings)
    late_warnings = _advise_on_missing_metrics(checked, folder)
    output.warn(*late_warnings)
    if describes:
        fall = _describe_fall(shown, is_continued=checked.start.history is not None)
        output.say(f"Done{fall}. The run is in {job.out}", bold=True)
    return Launched(folder, outcome, [*checked.warnings, *late_warnings])


def _describe_fall(shown: Sequence[Lines], *, is_continued: bool) -> str:
    first, last = next((lines.first for lines in shown if lines.first), None), shown[-1].last
    if not (first and last) or None in (first["loss"], last["loss"]):
        return ""
    since = f" since step {first['step']:,}" if is_continued else ""
    return f": loss {first['loss']:.4f} -> {last['loss']:.4f}{since}"


def _offer_to_continue(checked: Checked, folder: RunFolder, outcome: Outcome, *, has_saved: bool) -> None:
    job = checked.job
    submission = own_submission(checked.launcher.environment)
    # A job that saved nothing would come back to the same place for ever.
    may_requeue = outcome.state == "interrupted" and job.save and has_saved
    if submission and submission.restarts_by_itself and (outcome.was_signalled or outcome.has_lost_nodes):
        output.say(f"{submission.title} starts the job again from its checkpoint, unless the job was stopped.")
    elif submission and may_requeue and submission.requeue_if_due(outcome.exit_code - 128):
        output.say("Requeued. The job will continue from its checkpoint.")
    elif submission and outcome.has_lost_nodes and job.save and submission.requeue_for_lost_node():
        output.say("Requeued, to go on from the last checkpoint on nodes that work.")
    elif not job.script and (saved := checkpoints_under(folder.path)):
        output.say(f"Continue from {saved[0].name} with: gptlaunch run --resume {shlex.quote(job.out)}")
    elif job.runs_users_script and folder.read_status().get("state") != "completed":
        with contextlib.suppress(Refusal):
            if newest := folder.script_checkpoints().newest():
                output.say(f"Continue from step {newest.step} with: gptlaunch run --resume {shlex.quote(job.out)}")


def _advise_on_missing_metrics(checked: Checked, folder: RunFolder) -> list[str]:
    """On a full disk, the ranks' own warning is not written either."""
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


def _follow(checked: Checked, folder: RunFolder) -> Launched:
    job = checked.job
    output.warn(*checked.warnings)
    output.say(f"Node {job.node_rank} of {job.nodes}. Node 0 writes {job.out}, and shows the progress.")
    outcome = checked.launcher.follow(job, folder)
    if outcome.error:
        output.ending(outcome.error)
    return Launched(folder, outcome, checked.warnings)


def _submit(checked: Checked, folder: RunFolder, queue: QueueLauncher, describes: bool) -> Launched:
    job = checked.job
    rendered = render(job, checked.site)
    queue.try_out(job, rendered.files)
    write = written
    if not queue.shares_files:
        write, folder = mirrored, Mirror(job.out)
    with write(checked, rendered) as checked:
        output.warn(*checked.warnings)
        folder.update_status(state="queued", error=None, signal=None)
    log = queue.queue_log(folder)
    offset = log.stat().st_size if log.exists() else 0
    submission = queue.submit(folder)
    submission.note.write_text(submission.noted)
    if describes and not job.wait:
        output.say("\n".join(describe_launch(checked)))
    output.say(f"Submitted as {submission}.", bold=True)
    if job.wait:
        return Launched(folder, _wait_for(folder, log, offset), checked.warnings, submission)
    output.say(f"Follow it with: gptlaunch status {shlex.quote(job.out)}")
    return Launched(folder, Outcome("queued", 0), checked.warnings, submission)


def _wait_for(folder: RunFolder, log: Path, offset: int) -> Outcome:
    from launcher.cli.commands.logs import follow_log

    try:
        follow_log(folder, log, offset)
    except (KeyboardInterrupt, SystemExit):
        output.say("Stopping the job. Press Ctrl-C again to leave it to itself.")
        stop(folder)
        raise
    status = current_state(folder).status
    if status["error"]:
        output.ending(status["error"])
    exit_code = 1
    if status["state"] == "completed":
        exit_code = 0
    elif status["state"] == "interrupted":
        exit_code = 128 + (status.get("signal") or signal.SIGTERM)
    return Outcome(status["state"], exit_code, status["error"])
