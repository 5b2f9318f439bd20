"""What a launcher has to say and do. An instance stands for one launch, from one environment."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from launcher.backends.starters import Rendezvous
from launcher.job.hosts import Host
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.route import Route
from launcher.templating import FromShell, variable

if TYPE_CHECKING:
    from launcher.job.portable import Asked
    from launcher.plan.estimate import Estimate
    from launcher.supervisor.nodes import Nodes
    from launcher.supervisor.outcome import Outcome
    from launcher.supervisor.remote.container import Container


class Placement(NamedTuple):
    launcher: "Launcher"
    # With the defaults that follow from the hosts.
    settings: Settings
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()


class Settled(NamedTuple):
    job: Job
    warnings: Sequence[str] = ()


class Launcher(ABC):
    # As in "hosts alpha, beta, through ssh" and "submitted to Slurm".
    title: ClassVar[str]
    # True if ranks run on the machine that gptlaunch runs on.
    runs_ranks_here: ClassVar[bool] = False
    # False if every node runs a gptlaunch of its own.
    starts_every_node: ClassVar[bool] = True
    # The options that a `QueueLauncher` acts on when it submits, `wait` among them.
    submission_options: ClassVar[tuple[str, ...]] = ()
    # The values of --container that it takes, the usual one first. Or its scheduler starts gptlaunch in the image.
    runtimes: ClassVar[tuple[str, ...]] = ()
    brings_image: ClassVar[bool] = False
    # False if the ranks may have other files than this machine. The job is then carried to them, and checked there.
    shares_files: ClassVar[bool] = True
    # It can go on without a host, as --min-nodes asks.
    can_lose_hosts: ClassVar[bool] = False

    def __init__(self, environment: Mapping[str, str], hosts: Sequence[Host] = (), spares: Sequence[Host] = ()) -> None:
        # The user's, with the job's secrets. All that is started for the job gets this one, and not our own.
        self.environment = environment
        self.hosts = hosts
        # The rest of the list, and the hosts that were lost.
        self.spares = spares
        self.container: Container | None = None
        self.asked: Asked | None = None
        # A queue has started it, and this is the first that the run folder hears of that submission.
        self.is_first_start = False

    def inside(self, container: "Container") -> Self:
        changed = copy.copy(self)
        changed.container = container
        return changed

    def carrying(self, asked: "Asked", settings: Settings) -> "Launcher":
        """Unless it `shares_files`, it takes the job along. `settings` have what a search has chosen."""
        return self

    # Checking

    @classmethod
    def place(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        """Finds the hosts. It may answer with another class, for one of several ways of using the launcher."""
        return Placement(cls(environment), settings)

    @property
    def is_local(self) -> bool:
        """The whole job runs on this machine."""
        return self.runs_ranks_here and self.starts_every_node

    @property
    def is_in_image(self) -> bool:
        """This very process is."""
        return self.brings_image and self.runs_ranks_here

    @property
    def is_submitted(self) -> bool:
        return isinstance(self, QueueLauncher)

    @property
    def is_scheduled(self) -> bool:
        """Something else may end the job at any time."""
        return self.is_submitted or "SLURM_JOB_ID" in self.environment

    def fixes_port(self, settings: Settings) -> bool:
        """False if a free port may take the place of the job's."""
        return settings.origin("port") not in (None, "preset")

    def check(self, job: Job, settings: Settings) -> Iterator[Problem]:
        yield from ()

    def has_variable(self, name: str) -> bool:
        """For --env to pass on."""
        return name in self.environment

    def is_out_of_reach(self, job: Job, path: str) -> bool:
        """Whether the ranks are known not to see what this machine has there."""
        return False

    def check_program(self, settings: Settings) -> Iterator[Problem]:
        """That its own command is installed. Without that, nothing else about this machine is of interest."""
        yield from ()

    def settle(self, job: Job, estimate: "Estimate | None", *, may_ask: bool) -> Settled:
        """Gives a job that has passed its checks a request for CPUs and memory. `may_ask` the scheduler, and refuse."""
        return Settled(job)

    def check_hosts(self, job: Job) -> Iterator[Problem]:
        """What keeps a launch from this machine, and so is only a warning in a dry run."""
        yield from ()

    def route(self, job: Job) -> Route | None:
        """If its hosts can be reached through agents, they are also examined before the launch."""
        return None

    # Rendering

    def rendezvous(self, job: Job) -> Rendezvous:
        """The first node may find another port, and each node is told it as it starts."""
        port = FromShell(str(job.port), f'"${{GPTLAUNCH_PORT:-{job.port}}}"')
        if job.nodes == 1:
            return Rendezvous("0", "127.0.0.1", port)
        return Rendezvous(variable("NODE_RANK", job.node_rank), variable("MASTER_ADDR", job.master_addr), port)

    def exported(self, job: Job) -> dict[str, str]:
        """Variables for `launch.sh` to set. No secret may be among them."""
        return {}

    def time_warning(self, job: Job) -> int | None:
        """The signal that we have asked the scheduler to send before the time limit."""
        return None

    def setup_commands(self, job: Job) -> tuple[str, ...]:
        """Those of --setup that are left for `launch.sh` to run."""
        return job.setup

    def files(self, job: Job, *, port_is_fixed: bool) -> dict[str, str]:
        """For the run folder, beside the config and `launch.sh`."""
        return {}

    def command_by_hand(self, folder: RunFolder) -> list[str]:
        """Starts a run that was only written."""
        return ["bash", str(folder.launch_script)]

    # Running

    @abstractmethod
    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        """What the supervisor starts and watches."""

    def knock(self, host: Host) -> list[str]:
        """If it `can_lose_hosts`: a command that succeeds if the host is up."""
        raise NotImplementedError

    def follow(self, job: Job, folder: RunFolder) -> "Outcome":
        """The part of every node but the first, unless `starts_every_node`."""
        raise NotImplementedError

    @classmethod
    def queue_log(cls, folder: RunFolder) -> Path | None:
        """Where a submitted gptlaunch prints. --wait follows it."""
        return None

    @classmethod
    def submission_of(cls, folder: RunFolder) -> "Submission | None":
        return None

    @classmethod
    def own_submission(cls, environment: Mapping[str, str]) -> "Submission | None":
        """If its queue started this process, as it does once a submitted job's turn has come."""
        return None


class QueueLauncher(Launcher):
    """Hands the run to a scheduler, which starts `gptlaunch run --resume auto` when its turn comes."""

    @abstractmethod
    def try_out(self, job: Job, files: Mapping[str, str]) -> None:
        """Raises a Refusal if the scheduler would reject the rendered files. Nothing has been written yet."""

    @abstractmethod
    def submit(self, folder: RunFolder) -> "Submission": ...

    def expected_submission(self, folder: RunFolder) -> "Submission | None":
        """What `command_by_hand` will make, if that can be told in advance."""
        return None

    @classmethod
    @abstractmethod
    def queue_log(cls, folder: RunFolder) -> Path: ...

    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        raise NotImplementedError("A submitted job is supervised where it runs.")


class Submission(ABC):
    """A run in a scheduler's hands."""

    # Its launcher's value of --launcher, which also begins its keys in `--json`, and that launcher's title.
    name: ClassVar[str]
    title: ClassVar[str]
    # After an eviction or a lost node, with no word from us.
    restarts_by_itself: ClassVar[bool] = False

    def __init__(self, folder: RunFolder, noted: str) -> None:
        self.folder = folder
        # What finds the job again, as it stands in the note.
        self.noted = noted
        # Why the queue has given the job up, if `queue_state` has learnt that.
        self.failure: str | None = None

    @classmethod
    def noted_in(cls, folder: RunFolder) -> Self | None:
        note = folder.submission_note(cls.name)
        # A full disk can leave it empty.
        if not note.exists() or not (noted := note.read_text()):
            return None
        return cls(folder, noted)

    @property
    def job_id(self) -> str:
        return self.noted

    def __str__(self) -> str:
        return f"{self.title} job {self.job_id}"

    @property
    def note(self) -> Path:
        return self.folder.submission_note(self.name)

    @abstractmethod
    def queue_state(self) -> "QueueState | None":
        """None once the job has left the queue."""

    @classmethod  # noqa: B027
    def look_up_together(cls, submissions: Sequence[Self]) -> None:
        """Before the `queue_state` of many, so that a queue that allows it is asked only once."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def surrounds(self, environment: Mapping[str, str]) -> bool:
        """Whether a process with this environment runs inside the job."""

    def ask_to_stop(self) -> None:
        """While it runs. It is asked again until it has stopped, since a restart clears the request."""
        self.folder.ask_to_stop()

    def run_beside(self, arguments: Sequence[str]) -> int:
        """For a launcher that does not share our files: runs gptlaunch with these where the job runs."""
        raise NotImplementedError

    def requeue_if_due(self, stop_signal: int) -> bool:
        """Called inside the job, once it has saved and stopped for that signal."""
        return False

    def requeue_for_lost_node(self) -> bool:
        """Called inside the job, once it has failed for that reason."""
        return False


class QueueState(NamedTuple):
    # In the scheduler's own words, such as `PENDING (Priority)`.
    text: str
    is_waiting: bool
    # For how long --wait bears with it. None for as long as it takes.
    patience_s: float | None = None
