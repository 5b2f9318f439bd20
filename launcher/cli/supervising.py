"""Supervises a job on its nodes and, with `--min-nodes`, on those that are left after one is lost."""

from collections import Counter
from typing import NamedTuple

from launcher.cli.terminal import output
from launcher.cli.terminal.describe import describe_job, describe_launch
from launcher.cli.terminal.progress import Lines, showing_progress
from launcher.job.hosts import name_some
from launcher.preflight.check import Checked
from launcher.problems import Refusal
from launcher.render.files import render
from launcher.runner.write_run import written
from launcher.store.run.folder import RunFolder
from launcher.store.run.status import describe_stop
from launcher.supervisor.outcome import Outcome
from launcher.supervisor.supervise import Bounds, note_outcome, noting_signals, supervise

# With no new checkpoint in between.
_MOST_REGROUPINGS = 3


class SeenThrough(NamedTuple):
    checked: Checked
    outcome: Outcome
    # One for each set of nodes.
    shown: list[Lines]


def see_through(checked: Checked, folder: RunFolder, *, describes: bool) -> SeenThrough:
    shown: list[Lines] = []
    with written(checked, render(checked.job, checked.site)) as checked:
        output.warn(*checked.warnings)
        if describes:
            output.say("\n".join(describe_launch(checked)))
        outcome = _supervise(checked, folder, shown)
    if outcome.has_lost_nodes and checked.job.min_nodes:
        outcome = _go_on_after_losses(checked, folder, outcome, shown)
        note_outcome(outcome, folder)
    return SeenThrough(checked, outcome, shown)


def _supervise(checked: Checked, folder: RunFolder, shown: list[Lines]) -> Outcome:
    job, launcher = checked.job, checked.launcher
    nodes = launcher.nodes(job, folder, port_is_fixed=checked.site.port_is_fixed)
    with showing_progress(job) as lines:
        shown.append(lines)
        return supervise(job, folder, lines, nodes, Bounds(launcher.time_warning(job)))


def _go_on_after_losses(first: Checked, folder: RunFolder, outcome: Outcome, shown: list[Lines]) -> Outcome:
    from launcher.runner.recovery import regrouped

    tries: Counter[int] = Counter()
    while outcome.has_lost_nodes:
        step = folder.newest_saved_step()
        tries[step] += 1
        if tries[step] > _MOST_REGROUPINGS:
            return outcome._replace(error=f"{outcome.error}\nThat is {tries[step]} losses with no new checkpoint.")
        output.warn(f"{outcome.error}\nLooking for hosts to go on with.")
        try:
            # The pulse keeps the folder ours while the job is checked for other hosts.
            with folder.pulse.beating(), noting_signals() as signals:
                checked = regrouped(first, lambda: bool(signals or folder.stop_requested()))
            if checked is None or signals or folder.stop_requested():
                number = signals[0] if signals else folder.stop_requested()
                stopped = describe_stop(number, was_requested=not signals)
                return Outcome("interrupted", 128 + number, f"{stopped} {outcome.error}")
            with written(checked, render(checked.job, checked.site)) as checked:
                _announce(checked)
                outcome = _supervise(checked, folder, shown)
        except Refusal as refusal:
            return outcome._replace(error=f"{outcome.error}\nThe job cannot go on. {refusal}")
    return outcome


def _announce(checked: Checked) -> None:
    job = checked.job
    without = f", without {name_some(list(job.lost_hosts))}" if job.lost_hosts else ""
    output.say(f"Going on with {name_some([host.label for host in checked.launcher.hosts])}{without}.", bold=True)
    output.warn(*checked.start.warnings)
    output.say("\n".join(describe_job(job)))
