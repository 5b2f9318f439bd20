"""Supervises a job on its nodes and, with `--min-nodes`, on those that are left after one is lost."""

from collections import Counter
from collections.abc import Callable

from launcher.job.hosts import name_some
from launcher.preflight.check import CheckedJob
from launcher.problems import Refusal
from launcher.render.files import render
from launcher.runner.display import Display
from launcher.runner.lightening import Lightener
from launcher.runner.recovery import check_for_remaining_hosts
from launcher.runner.write_run import written
from launcher.schedulers import own_submission
from launcher.schedulers.base.scheduler import DirectScheduler
from launcher.store.run.folder import RunFolder
from launcher.store.run.status import describe_stop
from launcher.supervisor.outcome import Outcome
from launcher.supervisor.relay import Listener
from launcher.supervisor.supervise import Bounds, note_outcome, noting_signals, supervise

# The most recoveries that are tried without a new checkpoint in between.
_MOST_RECOVERIES = 3


def see_through(checked: CheckedJob, display: Display) -> tuple[CheckedJob, Outcome]:
    """Write the run and supervise it to its end. Return the job as it was written, and how it ended."""
    with written(checked, render(checked.job, checked.site)) as checked:
        display.warn(*checked.warnings)
        display.describe_launch(checked)
        outcome = supervise_once(checked, display)
    if outcome.has_lost_nodes and checked.job.min_nodes:
        outcome = _go_on_after_losses(checked, outcome, display)
        note_outcome(outcome, RunFolder(checked.job.out))
    return checked, outcome


def supervise_once(checked: CheckedJob, display: Display) -> Outcome:
    """Supervise a written run on one set of nodes."""

    def on_attempt(restart: int) -> None:
        if checked.job.notify:
            event = "restarted" if restart or checked.job.before_loss else "started"
            display.notify(RunFolder(checked.job.out), event, checked.scheduler.environment)

    with display.progress(checked.job) as listener:
        return supervise_nodes(checked, listener, on_attempt=on_attempt)


def supervise_nodes(
    checked: CheckedJob,
    listener: Listener,
    has_seen_enough: Callable[[], bool] = lambda: False,
    on_attempt: Callable[[int], None] = lambda _: None,
) -> Outcome:
    job, scheduler, folder = checked.job, checked.scheduler, RunFolder(checked.job.out)
    assert isinstance(scheduler, DirectScheduler)
    nodes = scheduler.nodes(job, folder, port_is_fixed=checked.site.port_is_fixed)
    if job.store:
        from launcher.runner.storing import with_store

        nodes = with_store(nodes, checked, listener)
    time_warning = scheduler.queue.time_warning(job) if scheduler.queue else None
    was_queued = own_submission(scheduler.environment) is not None and not job.lost_hosts
    bounds = Bounds(time_warning, has_seen_enough, checked.began_at, was_queued, Lightener(checked).remedy, on_attempt)
    return supervise(job, folder, listener, nodes, bounds)


def _go_on_after_losses(first: CheckedJob, outcome: Outcome, display: Display) -> Outcome:
    folder = RunFolder(first.job.out)
    tries: Counter[int] = Counter()
    while outcome.has_lost_nodes:
        step = folder.newest_saved_step()
        tries[step] += 1
        if tries[step] > _MOST_RECOVERIES:
            return outcome._replace(error=f"{outcome.error}\nThat is {tries[step]} losses with no new checkpoint.")
        display.warn(f"{outcome.error}\nLooking for hosts to go on with.")
        try:
            # The liveness heartbeat keeps the folder ours while the job is checked for other hosts.
            with folder.liveness.beating(), noting_signals() as signals:
                checked = check_for_remaining_hosts(first, lambda: bool(signals or folder.messages.stop_requested()))
            if checked is None or signals or folder.messages.stop_requested():
                number = signals[0] if signals else folder.messages.stop_requested()
                stopped = describe_stop(number, was_requested=not signals)
                return Outcome("interrupted", 128 + number, f"{stopped} {outcome.error}", has_saved=outcome.has_saved)
            with written(checked, render(checked.job, checked.site)) as checked:
                _announce(checked, display)
                later = supervise_once(checked, display)
            outcome = later._replace(has_saved=later.has_saved or outcome.has_saved)
        except Refusal as refusal:
            return outcome._replace(error=f"{outcome.error}\nThe job cannot go on. {refusal}")
    return outcome


def _announce(checked: CheckedJob, display: Display) -> None:
    job = checked.job
    without = f", without {name_some(list(job.lost_hosts))}" if job.lost_hosts else ""
    display.say(f"Going on with {name_some([host.label for host in checked.scheduler.hosts])}{without}.", bold=True)
    display.warn(*checked.start.warnings)
    display.describe_job(job)
