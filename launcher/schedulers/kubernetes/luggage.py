"""Decides what a Job that has a store takes along: gptlaunch itself, the project, and the job's other files.

The Pods find the last two at the paths that they have here.
"""

import base64
import io
import json
import os
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.job.cluster_values import volume_holding
from launcher.job.spec import Job
from launcher.job.values import split_weight
from launcher.store.bucket.inputs import stored_inputs
from launcher.store.bucket.places import Places
from launcher.store.bucket.views import usual_view
from launcher.store.code import own_files
from launcher.store.code.named_inputs import files_at, files_read_by_script, with_companions
from launcher.store.code.project import find_project
from launcher.store.code.saved import SavedCode

POD_HOME = "/var/tmp/gptlaunch"
POD_OUT, POD_SOURCE = f"{POD_HOME}/run", f"{POD_HOME}/source"
POD_START = f"{POD_SOURCE}/start.py"


class Luggage(NamedTuple):
    # This names the folder of the store in which it waits.
    name: str
    # This is the project's folder, if the project is sent.
    root: str | None
    files: Sequence[str]
    # The Pods have to be able to write into these.
    folders: Sequence[str]


def luggage_of(job: Job, name: str, *, continues: bool) -> Luggage:
    """Return what travels. A run that `continues` has its code and its inputs in the store already."""
    view = usual_view(str(job.store))
    saved = SavedCode.of(view.path) if continues else None
    root, script = None, job.script or ""
    is_here = os.path.isfile(script) or (not script.startswith("/") and os.path.isdir(job.workdir or ""))
    is_stored = saved and job.code != "current" and job.script == view.read_job().job.script
    if job.runs_users_script and is_here and not is_stored:
        project = find_project(job)
        is_module = not script.startswith("/")
        top = script.partition(".")[0]
        is_images_own = is_module and not job.code_root and not any(Path(project.root).glob(f"**/{top}*"))
        if not volume_holding(project.root, job.volume) and not (is_images_own and not files_read_by_script(job)):
            root = project.root
    data = [split_weight(source)[0] for source in (*job.data, *job.val_data)]
    named = [*data, job.tokenizer, job.init_from, job.load, job.requirements]
    named += [job.deepspeed_config if job.accelerate_keys else None, None if continues else job.resume]
    files = [file for path in named if path and path.startswith("/") for file in _files_named(path)]
    if job.script and not is_stored:
        files += files_read_by_script(job)
    files = [file for file in dict.fromkeys(files) if not volume_holding(file, job.volume)]
    folders = [root or (saved.root if saved else None), job.checkpoint_dir, *map(os.path.dirname, files)]
    if root or saved:
        folders.append(job.workdir if root else view.read_job().job.workdir)
    if continues:
        folders += [str(Places(view.path).path(one.place).parent) for one in stored_inputs(view.path)]
    return Luggage(name, root, files, [*filter(None, folders)])


def _files_named(path: str) -> list[str]:
    return [one for file in (*files_at(path), *files_at(f"{path}_*")) for one in with_companions(file)]


def scratch_folders(job: Job, folders: Iterable[str]) -> list[str]:
    """Return the folders that get an empty volume, so that the Pods can write there as any user.

    A folder at the top, such as /opt, would hide too much of the image, and is written to as it is.
    """
    wanted = {Path(one) for one in (POD_HOME, *folders) if one.count("/") > 1 and not volume_holding(one, job.volume)}
    return sorted(str(folder) for folder in wanted if wanted.isdisjoint(folder.parents))


def source_name() -> str:
    return f"gptlaunch-{own_files.own_digest()}"


def source_map() -> str:
    """Return the ConfigMap with this gptlaunch. It may hold 1 MiB, and all the Jobs of one version share it."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        for name, path in own_files.own_files():
            archive.add(os.path.realpath(path), name)
    needed = [line for line in own_files.needed_packages() if not line.startswith(own_files.FRAMEWORKS)]
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": source_name(), "labels": {"app.kubernetes.io/managed-by": "gptlaunch"}},
            "immutable": True,
            "data": {"start.py": Path(__file__).with_name("pod_start.py").read_text(), "needed.txt": "\n".join(needed)},
            "binaryData": {"gptlaunch.tar.xz": base64.b64encode(packed.getvalue()).decode()},
        }
    )
