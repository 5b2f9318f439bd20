"""The ways in which `run` goes on after its checks: supervising, following node 0, or submitting to Slurm."""

import contextlib
import shlex
import signal
from collections.abc import Iterator
from typing import Any

from launcher.backends.render import Rendered
from launcher.cli import output
from launcher.cli.describe import describe_launch
from launcher.cli.progress import showing_progress
from launcher.cluster import slurm
from launcher.cluster.nodes import AgentNodes, Nodes
from launcher.cluster.supervisor import Outcome, supervise
from launcher.launch.preflight import Checked
from launcher.launch.stage import staged
from launcher.store.checkpoint_search import checkpoints_under
from launcher.store.run_folder import RunFolder


def launch(checked: Checked, rendered: Rendered, *, describes: bool = True) -> tuple[int, dict[str, Any]]:
    """Returns the exit code, and what `--json` says of the launch."""
    job, folder = checked.job, RunFolder(checked.job.out)
    if _is_finished(checked, folder):
        if not job.node_rank:
            with folder.lock():
                folder.update_status(state="completed", error=None, step=job.steps)
        output.say(f"{job.out} has already made its {job.steps} steps. A larger --steps extends it.")
        outcome = Outcome("completed", 0)
    else:
        way = _follow if job.node_rank else _submit if checked.placement.mode == "sbatch" else _supervise
        outcome = way(checked, rendered, describes)
    summary = {"out": job.out, "state": outcome.state, "error": outcome.error, "last": folder.last_metrics()}
    submitted = {"slurm_job": slurm.job_id_of(folder)} if checked.placement.mode == "sbatch" else {}
    return outcome.exit_code, {**summary, **submitted, "warnings": checked.warnings}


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


@contextlib.contextmanager
def _staged(checked: Checked, rendered: Rendered) -> Iterator[RunFolder]:
    """Staging may add a warning, so they are shown after it."""
    with staged(checked, rendered) as folder:
        output.warn(*checked.warnings)
        yield folder


def _nodes(checked: Checked, folder: RunFolder) -> Nodes:
    job = checked.job
    if checked.placement.mode == "part":
        from launcher.cluster.peers import PeerNodes

        return PeerNodes(job, folder)
    if checked.placement.is_remote:
        return AgentNodes(job, folder, checked.placement.hosts, job.port if checked.site.port_is_fixed else 0)
    return Nodes(job, folder)


def _supervise(checked: Checked, rendered: Rendered, describes: bool) -> Outcome:
    job = checked.job
    with _staged(checked, rendered) as folder:
        if describes:
            output.say("\n".join(describe_launch(checked)))
        with showing_progress(job) as shown:
            outcome = supervise(job, folder, shown, _nodes(checked, folder))
    if not outcome.error:
        _warn_of_missing_metrics(checked, folder)
        losses = [record["loss"] for record in (shown.first, shown.last) if record and record["loss"] is not None]
        fall = f": loss {losses[0]:.4f} -> {losses[1]:.4f}" if len(losses) == 2 else ""
        if describes:
            output.say(f"Done{fall}. The run is in {job.out}", bold=True)
        return outcome
    output.error(outcome.error)
    # A job that saved nothing would come back to the same place for ever.
    may_requeue = outcome.state == "interrupted" and job.requeues and shown.checkpoint and slurm.own_batch_folder()
    if may_requeue and slurm.requeue_if_due(outcome.exit_code - 128, folder):
        output.say("Requeued. The job will continue from its checkpoint.")
    elif not job.script and (saved := checkpoints_under(folder.path)):
        output.say(f"Continue from {saved[0].name} with: gptlaunch run --resume {shlex.quote(job.out)}")
    return outcome


def _warn_of_missing_metrics(checked: Checked, folder: RunFolder) -> None:
    """On a full disk, the ranks' own warning is not written either."""
    job, resumes = checked.job, checked.start.resumes
    has_trained = resumes is None or resumes.step < job.steps
    last_step = (folder.last_metrics() or {"step": 0})["step"]
    if job.script or not has_trained or last_step >= job.steps:
        return
    warning = f"{folder.metrics} could not be written past step {last_step}."
    if job.save:
        warning += f" The checkpoint has the rest: make room, and run gptlaunch run --resume {shlex.quote(job.out)}"
    checked.warnings.append(warning)
    output.warn(warning)


def _follow(checked: Checked, rendered: Rendered, describes: bool) -> Outcome:
    from launcher.cluster.peers import follow

    job = checked.job
    output.warn(*checked.warnings)
    output.say(f"Node {job.node_rank} of {job.nodes}. Node 0 writes {job.out}, and shows the progress.")
    outcome = follow(job, RunFolder(job.out))
    if outcome.error:
        output.error(outcome.error)
    return outcome


def _submit(checked: Checked, rendered: Rendered, describes: bool) -> Outcome:
    from launcher.cli.logs import follow_log
    from launcher.cluster.run_state import current_status, stop

    slurm.try_out(rendered.files["job.sbatch"])
    with _staged(checked, rendered) as folder:
        folder.update_status(state="queued", error=None, signal=None)
    offset = folder.slurm_log.stat().st_size if folder.slurm_log.exists() else 0
    job_id = slurm.submit(folder)
    if describes and not checked.job.wait:
        output.say("\n".join(describe_launch(checked)))
    output.say(f"Submitted as Slurm job {job_id}.", bold=True)
    if not checked.job.wait:
        output.say(f"Follow it with: gptlaunch status {shlex.quote(checked.job.out)}")
        return Outcome("queued", 0)
    try:
        follow_log(folder, folder.slurm_log, offset)
    except (KeyboardInterrupt, SystemExit):
        output.say("Stopping the job. Press Ctrl-C again to leave it to itself.")
        stop(folder)
        raise
    status = current_status(folder)
    stopped_by = status.get("signal") or signal.SIGTERM
    if status["error"]:
        output.error(status["error"])
    return Outcome(
        status["state"], {"completed": 0, "interrupted": 128 + stopped_by}.get(status["state"], 1), status["error"]
    )
