"""Defines the supervisor's view of a job's nodes: it starts `launch.sh` on them, polls them, and ends them."""

from collections.abc import Mapping

from launcher.hosts.gpus import Gpu, troubled_gpus
from launcher.job.spec import Job
from launcher.store.run.folder import RunFolder
from launcher.store.run.status import Status
from launcher.supervisor.confinement import confined
from launcher.supervisor.failures import Breakdown, launcher_failure
from launcher.supervisor.outcome import Outcome
from launcher.supervisor.processes import Launchers


class Nodes:
    """Runs a job on this machine alone. Subclasses add other nodes."""

    # How long we may take to notice that a node has died. The ranks may complain of it sooner.
    detection_s = 0.0

    def __init__(self, job: Job, folder: RunFolder, environment: Mapping[str, str]) -> None:
        self.job = job
        self.folder = folder
        self.environment = environment
        self.launchers = Launchers(is_warm=job.starts_warm)
        self.hosts: list[str] = []

    def start(self, restart: int, signals: list[int]) -> Breakdown | None:
        command = confined(self.folder.path, ["bash", str(self.folder.launch_script)])
        self.launchers.start(command, self.folder.launcher_log, self.environment)
        return None

    def lost(self) -> Breakdown | None:
        """Return a breakdown if a node is lost. Call it at every poll, since it also keeps the connections alive."""
        return None

    def ended_launcher(self) -> Breakdown | None:
        tree = self.launchers.tree
        if tree is None or (code := tree.poll()) is None:
            return None
        return launcher_failure("The launcher", code, self.folder.launcher_log, tree.log_offset)

    def place_of(self, rank: int) -> str:
        return ""

    def end(self) -> None:
        """End an attempt's processes."""
        self.launchers.end_attempt()

    def close(self) -> None:
        """End all that was kept for a further attempt."""
        self.launchers.close()

    def troubled_gpus(self) -> list[tuple[str, Gpu]]:
        """Return the job's cards that are faulty or crowded, each with its host's name. Call it after `end`."""
        return [("", card) for card in troubled_gpus(self.job.gpus, self.environment)]

    def keep_alive(self) -> None:
        """Keep the nodes waiting between attempts. Call it every few seconds."""

    def before_restart(self) -> None:
        """Save what the next attempt could not do without."""

    def deliver(self, deadline: float = float("inf")) -> None:
        """Wait until the run's store has all that the ranks have saved, at most until that monotonic time."""

    def confirm(self, outcome: Outcome, status: Status | None = None) -> Outcome:
        """Tell the run's store how the run has ended, and return the outcome that holds after that.

        `status` takes the place of the one that the outcome makes.
        """
        return outcome

    def finish(self, outcome: Outcome) -> None:
        """Tell the nodes the outcome, once no further attempt will follow."""
