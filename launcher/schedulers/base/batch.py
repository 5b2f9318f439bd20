"""Defines the base class of the queues that run a batch script on nodes that share this machine's files."""

import shutil
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem, flag
from launcher.programs.templates import fill_for
from launcher.schedulers.base.scheduler import Placement, Queue
from launcher.schedulers.base.submission import BatchJob
from launcher.store.run.folder import RunFolder


class BatchQueue(Queue):
    """Submits a script, as for Slurm. It is rendered from `templates/FILE_NAME.j2`, and is named `job.SOMETHING`.

    The script must set GPTLAUNCH_BATCH to the run folder, send its output to `logs/NAME.log` there, run the job's
    `setup` commands, and then run `command`.
    """

    # The program that submits the script.
    command: ClassVar[str]
    job_class: ClassVar[type[BatchJob]]

    @classmethod
    @abstractmethod
    def place_in_allocation(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        """Return the scheduler that starts the nodes which the queue has given to this process."""

    @classmethod
    def place(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        if cls.job_class.id_variable not in environment:
            return Placement(cls(environment), settings)
        placement = cls.place_in_allocation(settings, environment)
        if cls.own_submission(environment):
            placement.scheduler.queue = cls(environment)
        return placement

    def template_values(self, job: Job) -> dict[str, Any]:
        """Return what the template needs besides `job`, `name` and `command`."""
        return {}

    def render(self, job: Job, *, port_is_fixed: bool) -> str:
        # After a lost node, a requeued job asks for all of its nodes again.
        job = job.changed(nodes=job.before_loss.get("nodes") or job.nodes)
        command = [sys.executable, "-P", "-m", "launcher", "run", "--resume", "auto", "--out", job.out]
        command += ["--launcher", self.job_class.name]
        if port_is_fixed:
            command += ["--port", str(job.port)]
        name = job.name or Path(job.out).name
        return fill_for(job, self.file_name, name=name, command=command, **self.template_values(job))

    def command_by_hand(self, folder: RunFolder) -> list[str]:
        return [self.command, str(folder.path / self.file_name)]

    def check_installed(self, settings: Settings) -> Iterator[Problem]:
        if shutil.which(self.command, path=self.environment.get("PATH")):
            return
        chooser = "--launcher"
        if "launcher" not in settings:
            chooser = " and ".join(flag(name) for name in self.submission_options if settings[name])
        yield Problem(
            f"{chooser} chose {self.title}, and {self.command} is not installed here. Run this on a login node, or on "
            "this machine with --launcher local. A run's folder is named by --out."
        )

    @classmethod
    def queue_log(cls, folder: RunFolder) -> Path:
        return folder.logs / f"{cls.job_class.name}.log"

    @classmethod
    def submission_of(cls, folder: RunFolder) -> BatchJob | None:
        return cls.job_class.noted_in(folder)

    @classmethod
    def own_submission(cls, environment: Mapping[str, str]) -> BatchJob | None:
        job_id, folder = cls.job_class.id_in(environment), environment.get("GPTLAUNCH_BATCH")
        return cls.job_class(RunFolder(folder), job_id) if job_id and folder else None
