"""`--launcher slurm` uses `sbatch` from a login node, and `srun` inside an allocation."""

import math
import re
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.asking_once import once
from launcher.job.cluster_values import ALL_MEMORY, slurm_seconds
from launcher.job.hosts import Host, expand_node_list
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate
from launcher.problems import Failure, Fix, Problem, Refusal, brief
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.base.batch import BatchQueue
from launcher.schedulers.base.node_request import NodeRequest
from launcher.schedulers.base.scheduler import JobGroup, Placement, ResourceRequest
from launcher.schedulers.base.submission import Submission
from launcher.schedulers.slurm import arrays, rules
from launcher.schedulers.slurm.job import BATCH_SCRIPT, SlurmJob, ask_slurm, complaint
from launcher.schedulers.slurm.options import options_in, value_of, with_quoted_value
from launcher.store.files import first_free
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.route import Connection, Route

if TYPE_CHECKING:
    from subprocess import CompletedProcess

# Slurm checks time limits only every so often, and may send its warning this much early.
_SLACK_S = 60
_LONGEST_WARNING_S = 65535
# With these variables set, srun would give our one task on a node only the share of one of the allocation's tasks.
_SHARE_OF_A_TASK = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND"),
    *("SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU", "SLURM_CPUS_PER_GPU", "SLURM_EXACT"),
)
# These would redirect the streams over which we talk to the agents, or cut their lines anywhere.
_OTHER_STREAMS = (
    *("SLURM_UNBUFFEREDIO", "SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE"),
    *("SRUN_INPUT", "SRUN_OUTPUT", "SRUN_ERROR"),
)
_GPUS_FOR_PYXIS = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
_ARRAY = ".array-"
_RUNTIMES = ("pyxis", "apptainer", "docker")


class Sbatch(BatchQueue):
    title = SlurmJob.title
    command = "sbatch"
    file_name = BATCH_SCRIPT
    job_class = SlurmJob
    submission_options = ("partition", "account", "time", "sbatch", "srun", "name", "cpus", "memory", "wait")
    runtimes = _RUNTIMES
    can_lose_hosts = can_throttle = True

    @classmethod
    def place(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        settings, warnings = rules.with_container_on_srun(settings)
        return super().place(settings, environment)._replace(warnings=warnings)

    @classmethod
    def place_in_allocation(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        return Srun.place_on(allocated_hosts(environment), "this Slurm allocation", settings, environment)

    def template_values(self, job: Job) -> dict[str, Any]:
        own_options = options_in(job.sbatch)
        return {
            "log": arrays.output_pattern(job.out, "logs/slurm.log"),
            "own_lines": [with_quoted_value(line) for line in job.sbatch],
            "asks_for_gpus": job.device == "cuda" and not rules.asks_for_gpus(own_options),
            "asks_for_cpus": not any(option.name in rules.CPU_OPTIONS for option in own_options),
            "memory": "0" if job.memory == ALL_MEMORY else job.memory,
            "saves_before_limit": _saves_before_limit(job),
            "warning_s": min(_LONGEST_WARNING_S, max(1, math.ceil(job.grace))),
        }

    def time_warning(self, job: Job) -> int | None:
        is_users_own = any(option.name == "signal" for option in options_in(job.sbatch))
        return signal.SIGUSR1 if _saves_before_limit(job) and not is_users_own else None

    def command_by_hand(self, folder: RunFolder) -> list[str]:
        command = super().command_by_hand(folder)
        script = (folder.path / BATCH_SCRIPT).read_text(errors="replace")
        if overriding := rules.overriding_variables(script, self.environment):
            return ["env", *(f"-u{name}" for name in overriding), *command]
        return command

    def check(self, job: Job, settings: Settings) -> Iterator[Problem]:
        yield from rules.check_sbatch_lines(job)
        yield from rules.check_srun_options(job)
        limit = slurm_seconds(job.time) if job.time else 0
        saves_ahead = job.grace + _SLACK_S
        if not (job.saves_checkpoints and 0 < limit < saves_ahead):
            return
        fixes: list[Fix] = [{"time": math.ceil((saves_ahead + _SLACK_S) / 60)}]
        if limit > _SLACK_S:
            fixes.append({"grace": limit - _SLACK_S})
        message = f"--time {job.time} is too short: the job saves up to {saves_ahead:g} s before it."
        yield Problem(message, tuple(fixes))

    def request_resources(self, job: Job, estimate: Estimate | None, *, may_ask: bool) -> ResourceRequest:
        from launcher.schedulers.slurm.request import with_acceptable_request, with_request

        def complaint_about(asking: Job) -> str | None:
            return self._test(self.render(asking, port_is_fixed=False))

        request = NodeRequest.planned(job, estimate)
        if may_ask:
            job, warnings = with_acceptable_request(job, request, self.environment, complaint_about)
        else:
            job, warnings = with_request(job, request)
        warnings = [*warnings, *rules.advise_on_sbatch_lines(job)]
        if overriding := rules.overriding_variables(self.render(job, port_is_fixed=False), self.environment):
            warnings.append(f"The job's own options take the place of {', '.join(overriding)} from your shell.")
        return ResourceRequest(job, warnings)

    def try_out(self, job: Job, text: str) -> None:
        if objection := self._test(text):
            raise Refusal(f"Slurm would reject this job: {objection}. Check it against `sinfo`.")

    def _test(self, script: str) -> str | None:
        def ask() -> "CompletedProcess[str]":
            return ask_slurm("sbatch", "--test-only", text=script, environment=self._environment_for(script))

        answer = once(arrays.request_in(script), ask)
        return complaint(answer) if answer.returncode else None

    def _environment_for(self, script: str) -> dict[str, str]:
        overriding = rules.overriding_variables(script, self.environment)
        return {name: value for name, value in self.environment.items() if name not in overriding}

    def can_wait_for(self, job: Job, earlier: Submission | None) -> bool:
        cluster = value_of("clusters", options_in(job.sbatch)) or self.environment.get("SBATCH_CLUSTERS")
        return isinstance(earlier, SlurmJob) and (earlier.cluster == cluster or not cluster)

    def submit(self, folder: RunFolder) -> Submission:
        return next(self.submit_group(JobGroup([folder], folder.path)))

    def group_files(self, texts: Sequence[str], group: JobGroup) -> list[tuple[list[int], str]]:
        files = []
        for numbers in arrays.alike(texts):
            text = texts[numbers[0]]
            if len(numbers) > 1:
                place = first_free(group.home, _ARRAY)
                text = arrays.array_script(text, len(numbers), place, group.home.name, group.most_at_once)
            files.append((numbers, text))
        return files

    def submit_group(self, group: JobGroup) -> Iterator[Submission]:
        texts = [(folder.path / BATCH_SCRIPT).read_text(errors="surrogateescape") for folder in group.folders]
        completed = [f"afterok:{earlier.job_id}" for earlier in group.after]
        others = dict.fromkeys(other.group_id for other in group.beside if isinstance(other, SlurmJob))
        ended = [f"afterany:{other}" for other in others] if group.most_at_once else []
        for numbers in arrays.alike(texts):
            runs, text = [group.folders[number] for number in numbers], texts[numbers[0]]
            script = runs[0].path / BATCH_SCRIPT
            if len(runs) > 1:
                place, name = first_free(group.home, _ARRAY), runs[0].read_job().job.name or group.home.name
                script = arrays.write_array(
                    place, arrays.array_script(text, len(runs), place, name, group.most_at_once), runs
                )
            job_id, sign, cluster = self._sbatch(script, text, [*completed, *ended]).partition(";")
            for task, run in enumerate(runs):
                yield SlurmJob(run, f"{job_id}{f'_{task}' * (len(runs) > 1)}{sign}{cluster}")
            # A throttle holds within one array, so the arrays take turns.
            if group.most_at_once:
                ended = [f"afterany:{job_id}"]

    def _sbatch(self, script: Path, text: str, dependencies: Sequence[str]) -> str:
        command = ["sbatch", "--parsable"]
        if dependencies:
            own = value_of("dependency", rules.options_of(text))
            command += [f"--dependency={','.join(filter(None, (own, *dependencies)))}", "--kill-on-invalid-dep=yes"]
        answer = ask_slurm(*command, str(script), environment=self._environment_for(text))
        if answer.returncode:
            raise Failure(f"Slurm rejected {script}: {complaint(answer)}")
        # A site's wrapper around sbatch may print other text before the id.
        return answer.stdout.split()[-1]


class Srun(AgentScheduler):
    """Starts the nodes of an allocation that this process runs in."""

    title = "srun"
    submission_options = ("srun",)
    runtimes = _RUNTIMES
    can_lose_hosts = True

    def check(self, job: Job, settings: Settings) -> Iterator[Problem]:
        yield from rules.check_srun_options(job)

    def route(self, job: Job) -> Route:
        connections = [Connection([*self._srun(job), *self.agent()], range(len(self.hosts)))]
        if self.container:
            return self.route_by(job, connections, self._for_srun())
        # srun passes on the whole environment itself.
        return Route(self.hosts, connections, self._for_srun(), sent={})

    def knock(self, host: Host) -> list[str]:
        return ["env", *(f"-u{name}" for name in _SHARE_OF_A_TASK), *_task_on_each([host]), "true"]

    def _srun(self, job: Job) -> list[str]:
        command = [*_task_on_each(self.hosts), "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--label"]
        command += _gpus_of_all_tasks(self.environment)
        if job.min_nodes:
            command.append("--no-kill")
        if self.container:
            command += self.container.srun_options()
        return command + [word for line in job.srun for word in shlex.split(line)]

    def _for_srun(self) -> dict[str, str]:
        left_out = (*_SHARE_OF_A_TASK, *_OTHER_STREAMS)
        environment = {name: value for name, value in self.environment.items() if name not in left_out}
        if not (self.container and self.container.runtime == "pyxis"):
            return environment
        for name in ("PYTHONPATH", "CUDA_HOME"):
            environment.pop(name, None)
        if self.container.on_gpu:
            # Only NVIDIA's own images ask for the GPUs themselves.
            return _GPUS_FOR_PYXIS | environment
        return environment


def _task_on_each(hosts: Sequence[Host]) -> list[str]:
    count = len(hosts)
    command = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
    return [*command, f"--nodelist={','.join(host.name for host in hosts)}", "--overlap", "--cpu-bind=none"]


def _gpus_of_all_tasks(environment: Mapping[str, str]) -> list[str]:
    """Return the srun option that gives our one task on a node the GPUs of all the allocation's tasks there.

    Even without its variable, a step takes the allocation's --gpus-per-task unless it asks otherwise.
    """
    each = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    # SLURM_TASKS_PER_NODE looks like 4(x2),3.
    tasks = [int(count) for count in re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_TASKS_PER_NODE", ""))]
    if each.isdecimal() and tasks:
        return [f"--gpus-per-node={int(each) * min(tasks)}"]
    return []


def _saves_before_limit(job: Job) -> bool:
    if job.saves_checkpoints:
        return True
    limit = slurm_seconds(job.time) if job.time else 0
    return job.save and job.runs_users_script and not 0 < limit < job.grace + _SLACK_S


def is_in_allocation(environment: Mapping[str, str]) -> bool:
    return "SLURM_JOB_ID" in environment


def is_on_only_allocated_node(environment: Mapping[str, str]) -> bool:
    return "SLURMD_NODENAME" in environment and len(allocated_hosts(environment)) == 1


def allocated_hosts(environment: Mapping[str, str]) -> list[Host]:
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise Refusal("gptlaunch is running once per srun task. Start it without srun, or give each its --node-rank.")
    listed = environment.get("SLURM_JOB_NODELIST", environment.get("SLURM_NODELIST", ""))
    try:
        return [Host(name) for name in expand_node_list(listed)]
    except ValueError as fault:
        raise Refusal(f"SLURM_JOB_NODELIST={brief(listed)} cannot be used: {fault}.") from None


SCHEDULER = Sbatch
