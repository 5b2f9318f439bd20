"""Checks users' own Slurm options, and Slurm's variables in their shell, against the job."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.problems import Problem, flag
from launcher.schedulers.slurm.options import SlurmOption, options_in

CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "exclusive")
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_ONE_TASK = "gptlaunch needs one task per node, and starts that node's ranks itself"
_OUR_STREAMS = "gptlaunch talks to the nodes through srun's own streams"
_NEVER_IN_SBATCH = {
    "time": "give --time to gptlaunch itself, so that the job saves before it",
    "array": "an array's tasks would share one run folder",
    "ntasks-per-gpu": _ONE_TASK,
    "wrap": "the script has a command of its own",
    "wait": "give --wait to gptlaunch itself",
}
_NEVER_IN_SRUN = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"), _ONE_TASK),
    **dict.fromkeys(("nodelist", "exclude", "relative"), "gptlaunch places the tasks on the allocated nodes"),
    **dict.fromkeys(("input", "output", "error", "pty", "unbuffered"), _OUR_STREAMS),
}
# Slurm's options that say the same as one of ours.
_OUR_NAMES = {
    "partition": "partition",
    "account": "account",
    "job-name": "name",
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "cpus"),
    **dict.fromkeys(MEMORY_OPTIONS, "memory"),
}
_PYXIS_OPTION = re.compile(r"(no-)?container-(?!id$)")
_VARIABLE_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
# A request in one of these spellings rules the others out.
_ALTERNATIVES = (("gres", "gpus", "gpus-per-node", "gpus-per-task"), MEMORY_OPTIONS, ("requeue", "no-requeue"))


def gpus_asked(option: SlurmOption, nodes: int) -> float | None:
    """Return the GPUs that an option asks for on each node, or None if it asks for none or that depends on the node."""
    if option.name == "gres":
        entries = [entry.removeprefix("gres/").removeprefix("gres:") for entry in (option.value or "").split(",")]
        entries = [entry for entry in entries if entry.partition(":")[0] == "gpu"]
    elif option.name in ("gpus", "gpus-per-node", "gpus-per-task"):
        entries = (option.value or "").split(",")
    else:
        return None
    counts = [entry.rpartition(":")[2] for entry in entries]
    total = sum(int(count) if count.isdecimal() else 1 for count in counts)
    if not entries:
        return None
    return total / nodes if option.name == "gpus" else total


def asks_for_gpus(options: Sequence[SlurmOption]) -> bool:
    return any(option.name == "gpus-per-socket" or gpus_asked(option, 1) is not None for option in options)


def check_sbatch_lines(job: Job) -> Iterator[Problem]:
    for option in options_in(job.sbatch):
        if reason := _conflict(option, job):
            yield Problem(f"--sbatch has {option}, but {reason}.")
        gpus = gpus_asked(option, job.nodes)
        if gpus is not None and gpus < job.gpus and job.device == "cuda":
            message = f"--sbatch has {option}, which is {gpus:g} for each node, and --gpus is {job.gpus}."
            yield Problem(f"{message} Ask for {job.gpus}, or leave that line out.", reads=("gpus",))


def _conflict(option: SlurmOption, job: Job) -> str | None:
    if option.name == "nodes" and option.value not in (str(job.nodes), f"{job.nodes}-{job.nodes}"):
        return f"the job has {job.nodes}: give --nodes to gptlaunch itself"
    if option.name == "ntasks" and option.value != str(job.nodes):
        return f"{_ONE_TASK}. Leave that line out"
    if option.name in ("ntasks-per-node", "tasks-per-node") and option.value != "1":
        return f"{_ONE_TASK}. Leave that line out"
    name = _OUR_NAMES.get(option.name)
    if name and getattr(job, name) and str(getattr(job, name)) != option.value:
        return f"{flag(name)} is {getattr(job, name)}. Give only one of them"
    return _NEVER_IN_SBATCH.get(option.name)


def check_srun_options(job: Job) -> Iterator[Problem]:
    for option in options_in(job.srun):
        if option.name in _NEVER_IN_SRUN:
            yield Problem(f"--srun has {option}, but {_NEVER_IN_SRUN[option.name]}. Leave it out.")
        elif option.name == "container-image":
            yield Problem(f"--srun has {option}, but gptlaunch has to mount its own files there. Give --image instead.")


def advise_on_sbatch_lines(job: Job) -> Iterator[str]:
    used = job.gpus if job.device == "cuda" else 0
    for option in options_in(job.sbatch):
        gpus = gpus_asked(option, job.nodes)
        if gpus is not None and gpus > used:
            yield f"--sbatch has {option}, which is {gpus:g} for each node, and the job uses {used}."
        elif option.name == "no-requeue" and job.save:
            yield "--sbatch has --no-requeue, so at its time limit the job saves, and waits for you to resume it."
        elif option.name in ("output", "error"):
            yield f"--sbatch has {option}, but all that the job prints goes to logs/slurm.log in its run folder."


def with_container_on_srun(settings: Settings) -> tuple[Settings, tuple[str, ...]]:
    """Move the Pyxis options of --sbatch to `srun`, and return the settings with any warning.

    On `sbatch`, Pyxis would run the batch script in the image, where there is neither gptlaunch nor `srun`.
    """
    moved = [option for option in options_in(settings["sbatch"]) if _PYXIS_OPTION.match(option.name)]
    if not moved:
        return settings, ()
    values: dict[str, Any] = {"container": "pyxis", "sbatch": [], "mount": [], "srun": []}
    for line in settings["sbatch"]:
        options = options_in([line])
        others = [option for option in options if option not in moved]
        if others == options:
            values["sbatch"].append(line)
        else:
            values["sbatch"].extend(map(str, others))
    for option in moved:
        if option.name == "container-image":
            values["image"] = option.value
        elif option.name == "container-mounts":
            values["mount"] += (option.value or "").split(",")
        elif option.value:
            values["srun"].append(f"--{option.name}={shlex.quote(option.value)}")
        else:
            values["srun"].append(str(option))
    warning = "The container options of --sbatch go on srun, as --image, --mount and --srun would put them."
    return settings.without("sbatch").with_source(Source("--sbatch", "file", values)), (warning,)


def options_of(batch_script: str) -> list[SlurmOption]:
    return list(options_in(re.findall(r"(?m)^#SBATCH\s+(.*)", batch_script)))


def overriding_variables(batch_script: str, environment: Mapping[str, str]) -> list[str]:
    """Return the environment's variables that `sbatch` would let override a line of the script."""
    names = {option.name for option in options_of(batch_script)} | {"array", "wait"}
    for alternatives in _ALTERNATIVES:
        if not names.isdisjoint(alternatives):
            names.update(alternatives)
    if "cpus-per-task" in names:
        names.add("cpus-per-gpu")
    variables = [f"SBATCH_{_VARIABLE_NAMES.get(name, name.upper().replace('-', '_'))}" for name in names]
    if "clusters" in names:
        variables.append("SLURM_CLUSTERS")
    return sorted(variable for variable in variables if variable in environment)
