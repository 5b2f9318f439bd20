"""Launches a checked job: it supervises the job, follows node 0, or submits the job to a queue."""

from dataclasses import replace

from launcher import under_way
from launcher.preflight.check import CheckedJob
from launcher.preflight.inputs.script_resume import is_complete
from launcher.runner.aftermath import advise_on_missing_metrics, continue_or_advise
from launcher.runner.display import Display
from launcher.runner.result import LaunchResult
from launcher.runner.submit import submit
from launcher.runner.supervision import see_through
from launcher.runner.waiting import after_earlier_runs, has_to_wait
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Queue
from launcher.schedulers.local import NodeRank
from launcher.store.bucket.note import was_apart
from launcher.store.run.folder import RunFolder
from launcher.supervisor.outcome import Outcome


def launch(checked: CheckedJob, display: Display) -> LaunchResult:
    job, scheduler = checked.job, checked.scheduler
    folder = RunFolder(job.out)
    if _is_finished(checked, folder):
        if not (job.node_rank or job.store or isinstance(scheduler, RemoteQueue)):
            with folder.lock():
                folder.update_status(state="completed", error=None, step=job.steps)
        display.say(f"{job.out} has already made its {job.steps} steps. A larger --steps extends it.")
        return _nothing_to_do(checked, folder, display)
    if is_complete(job, checked.start):
        display.say(f"{job.out} is complete. Another --steps, or other arguments after --, would extend it.")
        return _nothing_to_do(checked, folder, display)
    if has_to_wait(checked):
        return _wait_and_launch(checked, display)
    if isinstance(scheduler, NodeRank) and job.node_rank:
        return _follow(checked, folder, scheduler, display)
    if isinstance(scheduler, Queue):
        return submit(checked, scheduler, display)
    return _supervise(checked, folder, display)


def _wait_and_launch(checked: CheckedJob, display: Display) -> LaunchResult:
    later = after_earlier_runs(checked, display)
    if isinstance(later, Outcome):
        _notify(checked, later, display)
        display.error(str(later.error))
        return LaunchResult(RunFolder(checked.job.out), later, checked.warnings)
    with later:
        new_warnings = tuple(warning for warning in later.warnings if warning not in checked.warnings)
        return launch(replace(later, warnings=new_warnings), display)


def _is_finished(checked: CheckedJob, folder: RunFolder) -> bool:
    job, resumes = checked.job, checked.start.resumes
    if not (resumes and resumes.step == job.steps and checked.start.in_place):
        return False
    needs_nodes = was_apart(folder.path) or isinstance(checked.scheduler, RemoteQueue)
    if job.store and needs_nodes and folder.read_status().get("state") != "completed":
        return False
    # The last step is saved before it is validated and recorded, and a stop or a kill can come in between.
    last = folder.last_metrics() or {}
    if resumes.unwritten_metrics and last.get("step") != job.steps:
        return False
    owes_validation = resumes.unwritten_metrics and "val_loss" not in last
    owes_test_loss = job.log_format == "megatron" and job.eval_steps
    return folder.has_trained() or not (owes_validation or owes_test_loss)


def _nothing_to_do(checked: CheckedJob, folder: RunFolder, display: Display) -> LaunchResult:
    submission, outcome = None, Outcome("completed", 0)
    if checked.job.store and not isinstance(checked.scheduler, RemoteQueue):
        from launcher.runner.storing import store_finished_run

        outcome = store_finished_run(checked, display)
        if outcome.error:
            display.error(outcome.error)
        else:
            display.say(f"{checked.job.store} has all of it.")
    if isinstance(checked.scheduler, Queue):
        submission = checked.scheduler.submission_of(folder)
    return LaunchResult(folder, outcome, checked.warnings, submission)


def _supervise(checked: CheckedJob, folder: RunFolder, display: Display) -> LaunchResult:
    checked, outcome = see_through(checked, display)
    _notify(checked, outcome, display)
    if outcome.error:
        # Requeueing ends this very process, so the error is shown first.
        display.error(outcome.error)
        if next_step := continue_or_advise(checked, folder, outcome):
            display.say(next_step)
        return LaunchResult(folder, outcome, checked.warnings)
    late_warnings = advise_on_missing_metrics(checked, folder)
    display.warn(*late_warnings)
    display.done(checked)
    return LaunchResult(folder, outcome, [*checked.warnings, *late_warnings])


def _notify(checked: CheckedJob, outcome: Outcome, display: Display) -> None:
    if checked.job.notify and not checked.job.node_rank:
        display.notify(RunFolder(checked.job.out), outcome.state, checked.scheduler.environment)


def _follow(checked: CheckedJob, folder: RunFolder, node: NodeRank, display: Display) -> LaunchResult:
    job = checked.job
    display.warn(*checked.warnings)
    display.say(f"Node {job.node_rank} of {job.nodes}. Node 0 writes {job.out}, and shows the progress.")
    under_way.announce(job.out, goes_on=True)
    outcome = node.follow(job, folder)
    if outcome.error:
        display.error(outcome.error)
    return LaunchResult(folder, outcome, checked.warnings)
