"""Plans the container of `--image`: which runtime runs it, what it has to mount, and what rules it out."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import launcher as our_package
from launcher.job.cluster_values import Mount
from launcher.job.settings import Settings, option_name
from launcher.job.spec import Job
from launcher.problems import Problem, flag
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Queue, Scheduler
from launcher.schedulers.local import ThisMachine
from launcher.schedulers.slurm.job import ask_slurm
from launcher.schedulers.slurm.scheduler import is_in_allocation
from launcher.supervisor.remote.container import IMAGES_PYTHON, OURS, Container

# These folders are not mounted, because the host's would hide the image's own.
_SYSTEM = re.compile(r"/|/(opt|var|root|tmp|usr/local)|/(usr|bin|sbin|lib\w*|etc|proc|sys|dev)(/(bin|sbin|lib\w*))?")
# The agent needs these packages and the image may lack them, so the host's are mounted.
_LENT = ("psutil", "pynvml")
_FOR_APPTAINER = re.compile(r"/.*|(oras|library|shub|docker-\w+|oci(-archive)?|https?)://.*")


class Image(NamedTuple):
    """Holds the container that `--image` needs under a scheduler, and its problems."""

    # This is None unless we start the container ourselves. It lacks the folders that the job writes to.
    container: Container | None
    problems: Sequence[Problem]
    # These prevent a launch from this machine, and so are only warnings in a dry run.
    obstacles_here: Sequence[Problem]

    def around(self, scheduler: Scheduler, job: Job) -> Scheduler:
        """Return the scheduler that starts this job's ranks in the container, if there is one."""
        if self.container is None:
            return scheduler
        return scheduler.inside(_with_run_folders(self.container, job)._replace(on_gpu=job.device == "cuda"))


def plan_image(job: Job, scheduler: Scheduler, paths: Iterable[str], *, looks_here: bool) -> Image:
    """Work out the container that sees these paths, and check it. `looks_here` also checks this machine."""
    if not (job.image and scheduler.runtimes):
        return Image(None, list(_check_image(job, scheduler, None)), ())
    container = _container_for(job, paths, scheduler.environment)
    problems = list(_check_image(job, scheduler, _with_run_folders(container, job)))
    if not looks_here:
        return Image(container, problems, ())
    return Image(container, problems, list(_check_here(job, scheduler, container)))


def runtime_for(image: str, usual: str) -> str:
    if image.endswith(".sqsh") or ("#" in image and not image.startswith("/")):
        return "pyxis"
    if _FOR_APPTAINER.fullmatch(image):
        return "apptainer"
    return usual


def with_runtime(settings: Settings, scheduler: Scheduler) -> Settings:
    if not (settings["image"] and scheduler.runtimes):
        return settings
    return settings.with_defaults(container=runtime_for(settings["image"], scheduler.runtimes[0]))


def _container_for(job: Job, paths: Iterable[str], environment: Mapping[str, str]) -> Container:
    own = [Mount.parse(text) for text in job.mount]
    folders = {folder for path in paths if os.path.exists(path) for folder in _holding(path)}
    if os.path.isdir(cache := environment.get("HF_HOME", "")):
        folders.add(os.path.abspath(cache))
    package = str(Path(our_package.__file__).parent)
    lent = [Mount(_source_of(name), f"{OURS}/lent/{os.path.basename(_source_of(name))}", True) for name in _LENT]
    mounts = _with_folders([*own, *lent], folders)
    if not any(Path(package).is_relative_to(mount.target) and mount.source == mount.target for mount in mounts):
        mounts.append(Mount(package, package, True))
    passed_on = [name for name in job.env if "=" not in name]
    return Container(str(job.container), str(job.image), job.python or IMAGES_PYTHON, mounts, variables=passed_on)


def _with_run_folders(container: Container, job: Job) -> Container:
    written = {
        path for folder in (job.out, job.checkpoint_dir) if folder for path in (folder, os.path.realpath(folder))
    }
    mounts = [mount for mount in container.mounts if mount.target not in written]
    return container._replace(mounts=[*mounts, *(Mount(path, path) for path in sorted(written))])


def _source_of(module: str) -> str:
    spec = find_spec(module)
    assert spec and spec.origin
    return spec.origin.removesuffix("/__init__.py")


def _holding(path: str) -> Iterator[str]:
    """Yield what to mount for a path: its folder, or only the file if that is a system folder.

    Links are followed too, because the files of Hugging Face's cache are links into another folder.
    """
    for found in {path, os.path.realpath(path)}:
        folder = found if os.path.isdir(found) else os.path.dirname(found)
        if not _SYSTEM.fullmatch(folder):
            yield folder
        elif found != folder:
            yield found


def _with_folders(mounts: list[Mount], folders: Iterable[str]) -> list[Mount]:
    mounts = list(mounts)
    for folder in sorted(folders):
        if not any(Path(folder).is_relative_to(mount.target) for mount in mounts):
            mounts.append(Mount(folder, folder))
    return mounts


def _check_image(job: Job, scheduler: Scheduler, container: Container | None) -> Iterator[Problem]:
    given = [flag(name) for name in ("container", "mount") if getattr(job, name)]
    if given and not job.image:
        yield Problem(f"{' and '.join(given)} can take effect only with an --image. Name it.", reads=("image",))
    if not job.image or scheduler.is_in_image or isinstance(scheduler, RemoteQueue):
        return
    if not scheduler.runtimes and scheduler.queue:
        yield Problem(f"--launcher {job.launcher} cannot run an --image. Leave it out.")
    elif not scheduler.runtimes:
        yield Problem("Here, whatever starts gptlaunch has to start it inside the image. Leave --image out.")
    elif job.container not in scheduler.runtimes:
        yield Problem("Pyxis is a part of Slurm, and this job does not go through that.", ({"launcher": "slurm"},))
    elif not _can_run(str(job.container), job.image):
        message = f"--container {job.container} cannot run {job.image}."
        yield Problem(message, ({"container": runtime_for(job.image, "apptainer")},))
    elif job.container == "pyxis" and container:
        for mount in container.mounts:
            if re.search(r"[,:\s]", mount.source + mount.target):
                yield Problem(f"Pyxis cannot mount {mount.source}, which has a comma, a colon or a space. Move it.")


def check_python(job: Job, settings: Settings) -> Iterator[Problem]:
    if not (job.image and "python" in settings):
        return
    (typed,) = [value for key, value in settings.setters["python"].values.items() if option_name(key) == "python"]
    if not typed.startswith("/"):
        yield Problem(
            f"With --image, --python {typed} would be looked for outside it. Give its whole path in the image."
        )


def _can_run(runtime: str, image: str) -> bool:
    if image.endswith(".sqsh"):
        return runtime != "docker"
    if image.startswith("/") and not image.endswith(".sif") and not os.path.isdir(image):
        return runtime != "docker"
    return runtime == "apptainer" or not _FOR_APPTAINER.fullmatch(image)


def _check_here(job: Job, scheduler: Scheduler, container: Container) -> Iterator[Problem]:
    # On other hosts, starting the container is the check.
    if job.force or not (isinstance(scheduler, ThisMachine) or _is_on_cluster(scheduler)):
        return
    is_submitted = isinstance(scheduler, Queue)
    if container.image.startswith("/") and not os.path.exists(container.image):
        yield Problem(f"--image {job.image} does not exist. Check the path.")
    for mount in map(Mount.parse, job.mount):
        if not os.path.exists(mount.source):
            yield Problem(f"--mount names {mount.source}, which is not here. If only the nodes have it, add --force.")
    may_be_loaded = is_submitted and job.setup and job.container != "pyxis"
    if not (may_be_loaded or is_installed(container.runtime, scheduler.environment)):
        others = [name for name in scheduler.runtimes if is_installed(name, scheduler.environment)]
        fixes = tuple({"container": name} for name in others if _can_run(name, container.image))
        remedy = ""
        if is_submitted and job.container != "pyxis":
            remedy = " Load it with --setup, or add --force if only the nodes have it."
        elif is_submitted:
            remedy = " Add --force if only the nodes have it."
        yield Problem(f"--image needs {job.container}, which is not installed here.{remedy}", fixes)


def _is_on_cluster(scheduler: Scheduler) -> bool:
    return isinstance(scheduler, Queue) or is_in_allocation(scheduler.environment)


def is_installed(runtime: str, environment: Mapping[str, str]) -> bool:
    if runtime != "pyxis":
        return shutil.which(runtime, path=environment.get("PATH")) is not None
    has_srun = shutil.which("srun", path=environment.get("PATH"))
    return bool(has_srun) and "--container-image" in ask_slurm("srun", "--help", environment=environment).stdout


def advise_on_image(job: Job, scheduler: Scheduler) -> Iterator[str]:
    if job.container == "docker" and job.device == "cuda" and _is_on_cluster(scheduler):
        yield "Docker runs outside Slurm's control, and sees every GPU of a node. Use it only on whole nodes."
