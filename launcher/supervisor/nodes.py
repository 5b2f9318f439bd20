"""A job's nodes as the supervisor sees them: it starts `launch.sh` on them, asks after them, and ends them."""

from collections.abc import Mapping

from launcher.job.spec import Job
from launcher.store.run.folder import RunFolder
from launcher.supervisor.failures import Breakdown, launcher_failure
from launcher.supervisor.outcome import Outcome
from launcher.supervisor.processes import ProcessTree


class Nodes:
    """This machine alone."""

    # How long after a node's death the ranks' complaints about it may come before we know of it ourselves.
    detection_s = 0.0

    def __init__(self, job: Job, folder: RunFolder, environment: Mapping[str, str]) -> None:
        self.job = job
        self.folder = folder
        self.environment = environment
        self.tree: ProcessTree | None = None
        self.hosts: list[str] = []

    def start(self, restart: int, signals: list[int]) -> Breakdown | None:
        self.tree = ProcessTree(["bash", str(self.folder.launch_script)], self.folder.launcher_log, self.environment)
        return None

    def lost(self) -> Breakdown | None:
        """Also keeps the connections alive, so it is called at every turn."""
        return None

    def ended_launcher(self) -> Breakdown | None:
        if self.tree is None or (code := self.tree.poll()) is None:
            return None
        return launcher_failure("The launcher", code, self.folder.launcher_log, self.tree.log_offset)

    def place_of(self, rank: int) -> str:
        return ""

    def end(self) -> None:
        if self.tree:
            self.tree.end()

    def finish(self, outcome: Outcome) -> None:
        """No attempt will follow."""
